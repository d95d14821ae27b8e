"""MovieLens-1M as GroupLens publishes it, turned into the tables of its two descriptions."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from hetero_mmoe.errors import InputError

_FEWEST_RATINGS = 5
_COLUMNS = {
    "ratings": {"user": pa.int64(), "film": pa.int64(), "rating": pa.int8(), "timestamp": pa.int64()},
    "users": dict.fromkeys(("user", "gender", "age", "occupation", "zip"), pa.string()),
    "movies": dict.fromkeys(("film", "title", "genres"), pa.string()),
}


def convert(source: Path, folder: Path) -> None:
    """Writes a Parquet file for each .dat file. Ratings of 3 are neither liked nor disliked, and are left out."""
    for name, columns in _COLUMNS.items():
        table = _read(source / f"{name}.dat", columns)
        if name == "ratings":
            table = table.filter(pc.field("rating") != 3)
        pq.write_table(table, folder / f"{name}.parquet")


def convert_to_events(source: Path, folder: Path) -> None:
    """Writes the ratings of the films that have five or more. Those of one second keep the file's order."""
    ratings = _read(source / "ratings.dat", _COLUMNS["ratings"])
    films = ratings["film"].to_numpy()
    ratings = ratings.filter(np.bincount(films)[films] >= _FEWEST_RATINGS).sort_by(
        [("user", "ascending"), ("timestamp", "ascending")]
    )
    users = ratings["user"].to_numpy()
    order = np.arange(len(users)) - np.searchsorted(users, users) + 1
    pq.write_table(ratings.select(["user", "film"]).append_column("order", [order]), folder / "ratings.parquet")


def _read(path: Path, columns: dict[str, pa.DataType]) -> pa.Table:
    """Returns one of the publisher's files, which are Latin-1, with `::` between cells and no header."""
    try:
        return pyarrow.csv.read_csv(
            io.BytesIO(path.read_bytes().replace(b"::", b"\t")),
            pyarrow.csv.ReadOptions(column_names=list(columns), encoding="latin-1"),
            pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=columns),
        )
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise InputError(f"{path} is not as GroupLens publishes it, {'::'.join(columns)} ({error}).") from None
