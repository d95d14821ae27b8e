"""A TensorFlow Datasets split as a table, read from ArrayRecord files so that TensorFlow is not needed."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hetero_mmoe.config import flatten
from hetero_mmoe.errors import InputError

PREFIX = "tfds:"


class TfdsTable:
    """`tfds:NAME` is the dataset's train split, `tfds:NAME@SPLIT` another. Nested features read as `a.b`."""

    storage = "json"

    def __init__(self, location: str) -> None:
        import tensorflow_datasets as tfds

        name, _, split = location.removeprefix(PREFIX).partition("@")
        try:
            self._examples = tfds.data_source(name, split=split or "train")
        except Exception as error:  # builders run their authors' code, which raises anything
            reason = re.sub(r"\s+", " ", str(error).split("Available datasets")[0])[:300]
            raise InputError(
                f"{location} could not be loaded: {reason} Check the name and the network. A dataset whose "
                "builder needs TensorFlow must be exported to Parquet first."
            ) from None
        self.files = sorted(Path(self._examples.dataset_info.data_dir).glob("*.array_record*"))
        self.columns = list(flatten(self._examples[0])) if len(self._examples) else []

    def batches(self, positions: Sequence[int], blank_rows: bool) -> Iterator[list[pa.Array]]:
        for start in range(0, len(self._examples), 1 << 13):
            numbers = list(range(start, min(start + (1 << 13), len(self._examples))))
            rows = [flatten(example) for example in self._examples.__getitems__(numbers)]
            yield [pa.array([_plain(row[self.columns[at]]) for row in rows]) for at in positions]


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray | np.generic):
        cell = cell.tolist()
    if isinstance(cell, list):
        return [_plain(item) for item in cell]
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell
