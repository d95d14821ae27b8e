"""The store for a description: built once for each content, and found again in the cache."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from hetero_mmoe.activity import doing
from hetero_mmoe.data.description import Description, same_column
from hetero_mmoe.data.prepare.build import build_store
from hetero_mmoe.data.prepare.table_ids import match_log
from hetero_mmoe.data.store import FORMAT_VERSION, MANIFEST, Store, open_store
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import checksums, files
from hetero_mmoe.tables import reader
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.warm_start.earlier import Earlier

Engine = Callable[[Description, Path], dict[str, Any]]  # fills a folder, as `build_store` does
_LEFT_OUT_IF_UNSET = (
    r"(tables|labels)\.\d+\.time(_format)?|history\.outcome_wait|request|split\.leave_one_out|next_item_beside"
)
_FOUND = ("written", "clock", "has_zone", "left_out")  # the parts of a description that follow from the rest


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
    if name := same_column(
        description.weight, description.features | description.training_only
    ):  # not in `parse`, which opens old stores too
        raise InputError(
            f"`features.{name}` is the rows' `weight`, which tells sampled negatives from positives, so it would leak. "
            "Remove it from `features`."
        )
    identity = _identity(description, earlier)
    is_other_data = trained and not earlier and fingerprint_of(identity) != trained.manifest["fingerprint"]
    spelled_as = trained if trained and is_other_data and match_log(description, trained).renames else None
    # Writing `timezone: UTC` makes no other data, but it decides whether times with no zone are refused.
    reading = [description.notation.timezone, spelled_as and spelled_as.manifest["fingerprint"]]
    slot = (cache_dir or files.cache_root() / "stores") / _hash([FORMAT_VERSION, identity, reading])
    with files.locked(slot, wait=True):
        files.sweep(slot)
        try:
            return open_store(slot / "store")
        except InputError:  # absent or damaged
            files.remove(slot / "store")
        with files.atomic(slot / "store") as partial:
            partial.mkdir()
            manifest = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint_of(identity), "identity": identity}
            built = engine(description, partial) if engine else build_store(description, partial, earlier, spelled_as)
            manifest |= {"description": description.written} | built
            if _identity(description, earlier) != identity:
                raise InputError("The tables changed while they were being read. Try again once they are written.")
            files.write_versioned(partial / MANIFEST, manifest | {"checksums": checksums.of_folder(partial)})
        return open_store(slot / "store")


def meaning(identity: dict[str, Any]) -> dict[str, Any]:
    """Returns the identity without encodings and separators. Naming those does not make a table other data."""
    return {
        key: value for key, value in identity.items() if not key.endswith(("notation.encoding", "notation.separator"))
    }


def fingerprint_of(identity: dict[str, Any]) -> str:
    return _hash([1, meaning(identity)])  # runs and user states have stored it, so it outlasts format versions


def _hash(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def _identity(description: Description, earlier: Earlier | None) -> dict[str, Any]:
    """Returns all that a store depends on, by dotted key. A table stands as a hash of its content.

    A run goes on only with the identity that it saved. So keys that it may lack are left out where they are unset.
    """
    found: dict[str, Any] = {}
    for name, value in vars(description).items():
        found |= {} if name in _FOUND else dict(_entries(name, value, description.notation))
    kept = {key: value for key, value in found.items() if value or not re.fullmatch(_LEFT_OUT_IF_UNSET, key)}
    if earlier:
        content = _hash([earlier.store.manifest["fingerprint"], earlier.model])
        kept["--all_rows" if earlier.all_rows else "--init_from"] = f"content {content}"
    return kept | {"order of the features": list(description.kinds)}


def _entries(key: str, value: Any, shared: Notation) -> Iterator[tuple[str, Any]]:
    if isinstance(value, reader.Source):
        yield key, f"content {reader.digest(value)}"
        yield from _settings(f"{key}.notation", value.notation, shared)
    elif isinstance(value, Notation):  # the description has these two as keys of its own
        yield from _settings(key, value, Notation(time_format=value.time_format, timezone=value.timezone))
    elif isinstance(value, tuple) and key.endswith(".key") and len(value) == 1:
        yield key, value[0]
    elif isinstance(value, tuple | dict) or dataclasses.is_dataclass(value):
        named = value if isinstance(value, tuple | dict) else vars(value)
        parts = enumerate(named) if isinstance(named, tuple) else named.items()
        yield from (entry for name, part in parts for entry in _entries(f"{key}.{name}", part, shared))
    else:
        yield key, value


def _settings(key: str, own: Notation, usual: Notation) -> Iterator[tuple[str, Any]]:
    for name, value in vars(own).items():
        if value != getattr(usual, name):
            yield f"{key}.{name}", list(value) if isinstance(value, tuple) else value
