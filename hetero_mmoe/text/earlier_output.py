"""Records which model made an output, and refuses to replace one model's vectors by another's.

Parquet keeps the record in its metadata. CSV has none, so its record is a file beside it.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float32

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files, outputs

Identity = dict[str, str]
_KEYS = ("model", "revision")
_METADATA_KEY = b"hetero_mmoe.embed"
_TOLERANCE = 0.01  # of a vector's length; runtimes and devices differ by far less


def with_record(schema: pa.Schema, identity: Identity) -> pa.Schema:
    return schema.with_metadata({_METADATA_KEY: json.dumps(identity)})


def write_record_beside(output: Path, identity: Identity) -> None:
    if not _is_parquet(output):
        files.write_json(_beside(output), identity)


def read_record(output: Path) -> Identity | None:
    """Returns None for an output that has no record, such as one from an earlier release."""
    if not _is_parquet(output):
        outputs.check_json(_beside(output), _KEYS)
    if not has_content(output):
        return None
    if _is_parquet(output):
        return json.loads((pq.read_schema(output).metadata or {}).get(_METADATA_KEY, "null"))
    return json.loads(_beside(output).read_bytes()) if has_content(_beside(output)) else None


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def check_same_vectors(
    output: Path,
    record: Identity | None,
    stored: Float32[np.ndarray, "texts stored_width"],
    encoded: Float32[np.ndarray, "texts width"],
) -> None:
    """Compares the vectors that `output` has for some texts with those that today's model gives them.

    These decide, and not the names: a model may have moved, and a revision may change nothing but its README.
    """
    if stored.shape == encoded.shape:
        is_same = np.linalg.norm(stored - encoded, axis=1) <= _TOLERANCE * np.linalg.norm(stored, axis=1)
        if is_same.mean() >= 0.5:  # the user may have edited some of the texts
            return
    if record is None:
        made_by = "another model, which it does not name"
        remedy = "Pass the --model that made it"
    elif Path(record["model"]).is_absolute():
        made_by = f"another model: the one that was in {record['model']}, with the checksum {record['revision']}"
        remedy = "Pass a folder with that model as --model"
    else:
        made_by = f"another model or revision: {describe(record)}"
        remedy = f"Pass --model={record['model']}@{record['revision']}"
    raise InputError(
        f"{output} has the vectors of {made_by}. A ranker that was trained on those would misread this model's. "
        f"{remedy}. Or, to change the model, remove that file or name another output, and train anew."
    )


def describe(identity: Identity) -> str:
    return f"{identity['model']}, revision {identity['revision']}"


def _is_parquet(output: Path) -> bool:
    return output.suffix.lower() == ".parquet"


def _beside(output: Path) -> Path:
    return output.with_name(f"{output.name}.model.metadata")  # an ending that a folder's reader passes over
