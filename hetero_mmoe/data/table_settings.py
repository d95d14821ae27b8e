"""The keys of a description or a pipeline that say where a table is and how it is written."""

import zoneinfo
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from hetero_mmoe.errors import suggest
from hetero_mmoe.schema import BadKey, Schema, Texts
from hetero_mmoe.tables import tfds
from hetero_mmoe.tables.frames import FrameTable
from hetero_mmoe.tables.notation import BadSetting, Notation
from hetero_mmoe.tables.parts import located
from hetero_mmoe.tables.reader import Source

Frames = Mapping[str, FrameTable]
"""The tables in memory, by the text that stands in the place of their paths."""


class CommonNotation(Schema):
    """The settings that every command takes.

    Attributes:
        decimal: The decimal mark. It is needed only where all of a column's cells are ambiguous, like `1,234`.
        dates: The order of day and month. It is needed only where all of a column's cells are ambiguous, like
            `03/04/2024`.
        encoding: The encoding of text files, such as `cp1252` or `utf-16`. The default is UTF-8, and no other is
            guessed.
        separator: The character between cells, or `tab` or `space`. By default it is found from the header.
        missing: Spellings that mean an empty cell. For numbers, dates and labels they add to the usual ones, such as
            `NULL` and `N/A`. For ids other than the user's, they replace those.
    """

    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day_first", "month_first"] | None = None
    encoding: str | None = None
    separator: str | None = None
    missing: Texts | None = None

    @property
    def notation(self) -> Notation:
        return Notation(**{key: value for key, value in self if key in Notation.__dataclass_fields__})

    @pydantic.model_validator(mode="after")
    def _is_a_notation(self) -> Any:
        try:
            return self.notation and self
        except BadSetting as bad:
            raise BadKey(bad.setting, bad.problem) from None


def _check_zone(zone: str) -> str:
    if zone != "UTC" and zone not in (zones := zoneinfo.available_timezones()):
        raise ValueError(f"cannot be {zone!r}: it takes an IANA name. {suggest(zone, sorted(zones))}")
    return zone


Timezone = Annotated[str, pydantic.AfterValidator(_check_zone)]


class LogNotation(CommonNotation):
    """The further settings that a description takes, for all of its tables or for one.

    Attributes:
        list_separator: The characters, or `space`, between the ids in one cell. By default they are the comma, the
            semicolon, the vertical bar and Hive's Ctrl-B.
        time_format: A `strptime` pattern, or the unit of numeric times: `s`, `ms`, `us`, `ns` or a spreadsheet's
            `days`. The default, `auto`, finds it from the cells.
        timezone: The IANA zone of times with no offset, of the split's times, and of the hour and weekday features. The
            default is UTC, but it is required if only some times have an offset.
        exact_ids: Columns whose ids are taken as written, and never matched to another spelling, as `007` might be to
            `7`.
    """

    list_separator: str | None = None
    time_format: str | None = None
    timezone: Timezone | None = None
    exact_ids: Texts | None = None


class TableKeys(LogNotation):
    """The path alone may stand for the mapping.

    Attributes:
        path: A file, a folder, a glob or `tfds:NAME[@SPLIT]`. It is relative to `--data_dir`, or else to the
            description.
        columns: The names of all columns, for a file with no header.
    """

    path: str
    columns: Texts = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_path(cls, content: Any) -> Any:
        if isinstance(content, list):
            raise ValueError(
                "must be one file, folder or glob, or a mapping with that as its `path`. "
                "Join several DataFrames into one first, as `pd.concat` does."
            )
        return {"path": content} if isinstance(content, str) else content

    def source(self, folder: Path, shared: Notation, expected: tuple[str, ...], frames: Frames | None = None) -> Source:
        """Returns the table as the reader takes it. Its own settings replace the `shared` ones."""
        source = Source(self.path, self.columns, self.notation.over(shared), expected)
        if frames and self.path in frames:
            return source.at(frames[self.path])
        if self.path.startswith(tfds.PREFIX):
            return source
        return source.at(located(self.path, folder))
