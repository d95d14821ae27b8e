"""Amazon's 5-core reviews as S3-Rec prepared them, turned into the tables of descriptions/amazon.yaml."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe.errors import InputError

SETS = {"beauty": "Beauty", "sports": "Sports_and_Outdoors", "toys": "Toys_and_Games"}


def convert(name: str, source: Path, folder: Path) -> None:
    """Writes the reviews, whose time is their place in their user's order, and each item's brand and categories."""
    try:
        lines = [line.split() for line in _text(source, f"{name}.txt").splitlines()]
        attributes = json.loads(_text(source, f"{name}_item2attributes.json"))
        items = pa.table({"item": list(attributes), "attributes": list(attributes.values())})
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"{source} does not hold S3-Rec's two files for {name} ({error}).") from None
    reviews = {
        "user": [user for user, *own in lines for _ in own],
        "item": [item for _, *own in lines for item in own],
        "order": np.concatenate([np.arange(1, len(line)) for line in lines]),
    }
    pq.write_table(pa.table(reviews), folder / "reviews.parquet")
    pq.write_table(items, folder / "items.parquet")


def _text(folder: Path, name: str) -> str:
    with pa.input_stream(min(folder.glob(f"{name}*"), default=folder / name)) as stream:  # it may be gzipped
        return stream.read().decode()
