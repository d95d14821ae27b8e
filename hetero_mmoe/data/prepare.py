"""The store for a description: built once for each content, and found again in the cache."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import xxhash

from hetero_mmoe import files
from hetero_mmoe.config import flatten
from hetero_mmoe.data.build import build_store
from hetero_mmoe.data.description import Description, same_column
from hetero_mmoe.data.store import FORMAT_VERSION, MANIFEST, Store, open_store
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import reader


def prepare(description: Description, cache_dir: Path | None = None) -> Store:
    if name := same_column(description.weight, description.features):  # not in `parse`, which opens old stores too
        raise InputError(
            f"`features.{name}` is the rows' `weight`, which tells sampled negatives from positives, so it would leak. "
            "Remove it from `features`."
        )
    identity = _identity(description)
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps([FORMAT_VERSION, identity]).encode())
    slot = (cache_dir or files.cache_root() / "stores") / fingerprint
    with files.locked(slot, wait=True):
        files.sweep(slot)
        try:
            return open_store(slot / "store")
        except InputError:  # absent or damaged
            files.remove(slot / "store")
        with files.atomic(slot / "store") as partial:
            partial.mkdir()
            manifest = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "identity": identity}
            manifest |= {"description": description.written} | build_store(description, partial)
            if _identity(description) != identity:
                raise InputError("The tables changed while they were being read. Try again once they are written.")
            files.write_json(partial / MANIFEST, manifest)
        return open_store(slot / "store")


def _identity(description: Description) -> dict[str, Any]:
    """All that a store depends on, by dotted key. A table stands as a hash of its content."""

    def plain(value: Any) -> Any:
        if isinstance(value, reader.Source):
            return f"content {reader.digest(value)}"
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value) if field.name != "written"]
            return {name: plain(getattr(value, name)) for name in names}
        if isinstance(value, tuple):
            return {str(i): plain(item) for i, item in enumerate(value)}
        return value

    found = flatten(plain(description))
    unset = [key for key, value in found.items() if key.startswith("notation.") and not value]  # as in older stores
    return {key: value for key, value in found.items() if key not in unset} | {
        "order of the features": list(description.kinds)
    }
