"""Reads, from a description or a pipeline, where a table is and how it is written."""

import zoneinfo
from pathlib import Path
from typing import Any

from hetero_mmoe.data.strict_yaml import Section
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tables import tfds
from hetero_mmoe.tables.notation import SETTINGS, WAYS, Notation
from hetero_mmoe.tables.parts import located
from hetero_mmoe.tables.reader import Source

NOTATION_KEYS = (*SETTINGS, "list_separator", "time_format", "timezone")
TABLE_KEYS = ("path", "columns", *NOTATION_KEYS)


def read_notation(section: Section) -> Notation:
    settings: dict[str, Any] = {key: section.optional(key) for key in NOTATION_KEYS if key != "missing"}
    settings |= {key: section.choice(key, ways) for key, ways in WAYS.items() if key in section}
    if (zone := settings["timezone"]) not in (None, "UTC") and zone not in (zones := zoneinfo.available_timezones()):
        raise section.refuse("timezone", f"cannot be {zone!r}: it takes an IANA name. {suggest(zone, sorted(zones))}")
    missing = section.texts("missing") if "missing" in section else None
    try:
        return Notation(**settings, missing=missing)
    except InputError as error:
        _, key, problem = str(error).split("`", 2)
        raise section.refuse(key, problem.strip()) from None


def read_source(table: Section, folder: Path, shared: Notation, expected: tuple[str, ...]) -> Source:
    """The table's own settings replace the `shared` ones."""
    path = table.text("path")
    location = path if path.startswith(tfds.PREFIX) else located(path, folder)
    return Source(location, table.texts("columns"), read_notation(table).over(shared), expected)
