"""The selected columns as a model's inputs. All that is fitted here comes from training rows."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Float32
from scipy.special import ndtri

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.blocks import is_present, value_counts
from hetero_mmoe.selection.cells import as_floats
from hetero_mmoe.selection.levels import Levels, categories, quantile_bins
from hetero_mmoe.tables.chunk import Chunk

_BINS, _KNOTS = 10, 64


@dataclass(frozen=True)
class Feature:
    name: str
    kind: str  # categories, numbers or times
    marks: list[float]  # of its levels
    shares: list[float]  # of the training rows, in each level
    knots: list[float]  # a number's quantiles
    normal: list[float]  # and where those are in a normal distribution

    @property
    def is_category(self) -> bool:
        return self.kind == "categories"

    @property
    def seen(self) -> list[int]:
        return np.flatnonzero(self.shares).tolist()

    @property
    def levels(self) -> Levels:
        return Levels(np.array(self.marks), binned=not self.is_category)

    def inputs(self, values: Float[np.ndarray, " rows"]) -> list[np.ndarray]:
        """A category's indicators. Or a number's normal score, which tames outliers, and a flag if it had gaps."""
        if self.is_category:
            return list(self.levels.codes(values)[None] == np.array(self.seen)[:, None])
        known = is_present(values)
        scores = np.where(known, np.interp(values, self.knots, self.normal), 0)
        return [scores, ~known] if self.levels.size - 1 in self.seen else [scores]


def fitted_feature(name: str, kind: str, values: Float[np.ndarray, " rows"]) -> Feature:
    distinct, counts = found = value_counts(values)
    is_category = kind == "categories"
    levels = categories(found) if is_category else quantile_bins(found, _BINS)
    knots, normal = [0.0], [0.0]
    if len(distinct) and not is_category:
        at = np.unique(np.searchsorted(counts.cumsum(), np.linspace(0, counts.sum(), _KNOTS + 1)))
        knots, normal = distinct[at].tolist(), ndtri((counts.cumsum() - counts / 2)[at] / counts.sum()).tolist()
    shares = (levels.tally(found, len(values)) / len(values)).tolist()
    return Feature(name, kind, levels.marks.tolist(), shares, knots, normal)


def design(
    features: Sequence[Feature], values: Float[np.ndarray, "columns rows"]
) -> Float32[np.ndarray, "rows inputs"]:
    inputs = [x for feature, cells in zip(features, values, strict=False) for x in feature.inputs(cells)]
    return np.stack(inputs, axis=1, dtype=np.float32)


def read_column(chunk: Chunk, feature: Feature) -> Float[np.ndarray, " rows"]:
    """Returns a feature's values. Its cells must be of the kind that they were in training."""
    column = as_floats(chunk, feature.name, feature.is_category)
    if feature.kind == "numbers" and column.kind == "categories" and column.word is None:  # saved as pandas' category
        return chunk.numbers(feature.name)
    if feature.kind == "numbers" and column.kind == "flags":
        return column.values
    if feature.kind == "numbers" and column.kind == "categories":  # 1 and 0 may come back as yes and no
        with contextlib.suppress(InputError):
            return chunk.labels(feature.name, (), None)
    if column.kind != feature.kind and (known := is_present(column.values)).any():
        wanted = "a date such as 2024-03-10" if feature.kind == "times" else "a number"
        row = int(known.argmax()) if column.word is None else column.word
        raise chunk.refuse(feature.name, row, f"is not {wanted}, as the column's cells were in training. Mend it.")
    return column.values.astype(float)
