"""The store for a description: built once for each content, and found again in the cache."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import xxhash

from hetero_mmoe.activity import doing
from hetero_mmoe.data.description import Description, same_column
from hetero_mmoe.data.prepare.build import Manifest, build_store
from hetero_mmoe.data.prepare.table_ids import match_log
from hetero_mmoe.data.store import FORMAT_VERSION, MANIFEST, Store, open_store
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import checksums, files
from hetero_mmoe.tables import reader
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.notation import Notation

Engine = Callable[[Description, Path], Manifest]  # fills a folder, as `build_store` does
_LEFT_OUT_IF_UNSET = (
    r"(tables|labels)\.\d+\.time(_format)?|history\.outcome_wait|request|split\.leave_one_out|next_item_beside|lists"
)
# The parts of a description that follow from the rest.
_FOUND = ("written", "clock", "has_zone", "left_out", "shown")


class Earlier(Protocol):
    """A trained model whose store the new one continues, such as a warm start's."""

    @property
    def identity(self) -> dict[str, str]:
        """What the new store depends on, besides its description."""

    def build_store(self, description: Description, path: Path) -> Manifest:
        """Fills a folder, in place of the plain `build_store`."""


@doing("Preparing the data")
def prepare(
    description: Description,
    cache_dir: Path | None = None,
    earlier: Earlier | None = None,
    engine: Engine | None = None,
    trained: Store | None = None,
) -> Store:
    """Returns the store of a description. For a model that was `trained` on another, ids are spelled as there.

    `engine` builds the store in place of this process. It cannot start from an `earlier` one.
    """
    _refuse_weight_as_feature(description)
    identity = _identify(description, earlier)
    spelled_as = None  # an `earlier` model spells the ids itself
    if trained and not earlier and _needs_respelling(description, identity, trained):
        spelled_as = trained
    build: Engine = functools.partial(build_store, trained=spelled_as)
    if engine:
        build = engine
    elif earlier:
        build = earlier.build_store
    # Writing `timezone: UTC` makes no other data, but it decides whether times with no zone are refused.
    reading = [
        description.notation.timezone,
        spelled_as and spelled_as.manifest["fingerprint"],
        description.shown is None,
    ]
    if description.impressions.table is not None:  # the search for leaks also reads the columns that are not named
        reading.append(reader.digest(description.impressions))
    slot = (cache_dir or files.find_cache_root() / "stores") / hash_json([FORMAT_VERSION, identity, reading])
    with files.locked(slot, wait=True):
        files.sweep(slot)
        try:
            return open_store(slot / "store")
        except InputError:  # absent or damaged
            files.remove(slot / "store")
        with files.atomic(slot / "store") as partial:
            partial.mkdir()
            manifest = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint_of(identity), "identity": identity}
            manifest["description"] = description.written
            manifest |= build(description, partial)
            if _identify(description, earlier) != identity:
                raise InputError("The tables changed while they were being read. Try again once they are written.")
            files.write_versioned(partial / MANIFEST, manifest | {"checksums": checksums.hash_folder(partial)})
        return open_store(slot / "store")


def _refuse_weight_as_feature(description: Description) -> None:
    """Parsing a description does not check this, since it also opens stores that were made before the rule."""
    name = same_column(description.weight, description.features | description.training_only)
    if name:
        raise InputError(
            f"`features.{name}` is the rows' `weight`, which tells sampled negatives from positives, so it would leak. "
            "Remove it from `features`."
        )


def _needs_respelling(description: Description, identity: dict[str, Any], trained: Store) -> bool:
    is_other_data = fingerprint_of(identity) != trained.manifest["fingerprint"]
    return is_other_data and bool(match_log(description, trained).renames)


def meaning(identity: dict[str, Any]) -> dict[str, Any]:
    """Returns the identity without encodings and separators. Naming those does not make a table other data."""
    return {
        key: value for key, value in identity.items() if not key.endswith(("notation.encoding", "notation.separator"))
    }


def fingerprint_of(identity: dict[str, Any]) -> str:
    return hash_json([1, meaning(identity)])  # runs and user states have stored it, so it outlasts format versions


def hash_json(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def _identify(description: Description, earlier: Earlier | None) -> dict[str, Any]:
    """Returns all that a store depends on, by dotted key. A table stands as a hash of its content.

    A run goes on only with the identity that it saved. So keys that it may lack are left out where they are unset.
    """
    words = frozenset(map(folded, _list_words(description.written)))
    entries: dict[str, Any] = {}
    for name in (field.name for field in dataclasses.fields(description)):
        if name not in _FOUND:
            entries.update(_list_entries(name, getattr(description, name), description.notation, words))
    identity = {key: value for key, value in entries.items() if value or not re.fullmatch(_LEFT_OUT_IF_UNSET, key)}
    if earlier:
        identity |= earlier.identity
    return identity | {"order of the features": list(description.kinds)}


def _list_words(written: Any) -> Iterator[str]:
    """Yields all keys and values of a description. A column that is none of them reaches no model."""
    if isinstance(written, str):
        yield written
    elif isinstance(written, dict | list):
        for part in [*written, *written.values()] if isinstance(written, dict) else written:
            yield from _list_words(part)


def _list_entries(key: str, value: Any, shared: Notation, words: frozenset[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, reader.Source):
        yield key, f"content {reader.digest(value, words)}"
        yield from _list_changed_settings(f"{key}.notation", value.notation, shared)
    elif isinstance(value, Notation):  # the description has these two as keys of its own
        yield from _list_changed_settings(key, value, Notation(time_format=value.time_format, timezone=value.timezone))
    elif isinstance(value, tuple) and key.endswith(".key") and len(value) == 1:
        yield key, value[0]
    elif isinstance(value, tuple | dict) or dataclasses.is_dataclass(value):
        named = value if isinstance(value, tuple | dict) else vars(value)
        parts = enumerate(named) if isinstance(named, tuple) else named.items()
        yield from (entry for name, part in parts for entry in _list_entries(f"{key}.{name}", part, shared, words))
    else:
        yield key, value


def _list_changed_settings(key: str, notation: Notation, usual: Notation) -> Iterator[tuple[str, Any]]:
    for name, value in vars(notation).items():
        if value != getattr(usual, name):
            yield f"{key}.{name}", list(value) if isinstance(value, tuple) else value
