"""The columns as a model's inputs. All that is fitted here comes from training rows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Float32
from scipy.special import ndtri

from hetero_mmoe.clusters import Clusters
from hetero_mmoe.cores import prefetched
from hetero_mmoe.distinct import map_distinct
from hetero_mmoe.selection.blocks import is_present, value_counts
from hetero_mmoe.selection.levels import Levels, categories, quantile_bins
from hetero_mmoe.tabular.sizing import choose_threads

# `dates` are days before the as-of time. Models of format 1 have `ids`, as they are spelled, and `times`, in seconds.
Kind = Literal["categories", "numbers", "dates", "ids", "times"]
Values = Float[np.ndarray, " rows"]
ColumnValues = Float[np.ndarray, "columns rows"]
_BINS, _KNOTS = 10, 64
_PLENTY_OF_ROWS = 50_000


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    kind: Kind
    marks: list[float]  # of its levels
    shares: list[float]  # of the training rows' weight, in each level
    knots: list[float]  # a number's quantiles
    normal: list[float]  # and where those are in a normal distribution
    unit: str = ""
    gap_word: str = ""  # the commonest of the cells among its numbers that were read as gaps
    values: Sequence[float] = ()  # sorted, if there are many and they have effects
    effects: Sequence[float] = ()
    known: Sequence[float] = ()  # all of a category's values in training
    spelling: dict[str, Any] | None = None  # theirs, as the fields of a `Spelling`
    wording: dict[str, str] = dataclasses.field(default_factory=dict)  # for `words.state`

    @property
    def is_category(self) -> bool:
        return self.kind in ("categories", "ids")

    @property
    def is_flag(self) -> bool:
        return self.kind == "numbers" and not (self.unit or self.wording) and set(self.knots) <= {0, 1}

    @property
    def seen(self) -> list[int]:
        return np.flatnonzero(self.shares).tolist()

    @property
    def levels(self) -> Levels:
        return Levels(np.array(self.marks), binned=not self.is_category)

    def effect(self, values: Values) -> Values:
        """A gap and a new value have none."""
        known, effects = self._effects
        at = np.searchsorted(known, values).clip(max=len(known) - 1)
        return np.where(known[at] == values, effects[at], 0)

    @functools.cached_property
    def _effects(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.values), np.array(self.effects)

    def linear_inputs(self, values: Values) -> list[np.ndarray]:
        """A category's indicators. Or a number's normal score, which tames outliers, and a flag if it had gaps."""
        if self.is_category:
            return list(self.levels.codes(values)[None] == np.array(self.seen)[:, None])
        scores = self.tree_input(values)
        return [np.nan_to_num(scores), np.isnan(scores)][: 1 + bool(self.shares[-1])]

    def tree_input(self, values: Values) -> np.ndarray:
        """A category's level, or a number's normal score with its gaps."""
        if self.is_category:
            return self.levels.codes(values)
        return map_distinct(self._normal_scores, values)

    def _normal_scores(self, values: np.ndarray) -> np.ndarray:
        return np.where(is_present(values), np.interp(values, self.knots, self.normal), np.nan)


def fitted_feature(name: str, kind: Kind, values: Values, weights: Values | None = None) -> Feature:
    distinct, counts = found = value_counts(values)
    is_category = kind == "categories"
    levels = categories(found) if is_category else quantile_bins(found, _BINS)
    knots, normal = [0.0], [0.0]
    if len(distinct) and not is_category:
        at = np.unique(np.searchsorted(counts.cumsum(), np.linspace(0, counts.sum(), _KNOTS + 1)))
        knots, normal = distinct[at].tolist(), ndtri((counts.cumsum() - counts / 2)[at] / counts.sum()).tolist()
    is_weighted = weights is not None and np.ptp(weights) > 0
    tally = np.bincount(levels.codes(values), weights, levels.size) if is_weighted else levels.tally(found, len(values))
    return Feature(name, kind, levels.marks.tolist(), (tally / tally.sum()).tolist(), knots, normal)


class Design(NamedTuple):
    inputs: Float32[np.ndarray, "rows inputs"]
    owners: list[int]  # each input's feature


def design(
    features: Sequence[Feature], values: ColumnValues, for_trees: bool, out_of_fold: Mapping[str, Values] | None = None
) -> Design:
    """`values` may have further columns. Training rows get their effects from `out_of_fold`."""

    def make_inputs(feature_and_cells: tuple[Feature, Values]) -> list[np.ndarray]:
        feature, cells = feature_and_cells
        inputs = [feature.tree_input(cells)] if for_trees else feature.linear_inputs(cells)
        if feature.values:
            inputs.append(out_of_fold[feature.name] if out_of_fold else feature.effect(cells))
        return [column.astype(np.float32) for column in inputs]

    by_feature = list(prefetched(make_inputs, zip(features, values, strict=False), choose_threads(values.size)))
    owners = [i for i, inputs in enumerate(by_feature) for _ in inputs]
    return Design(np.stack([column for inputs in by_feature for column in inputs]).T, owners)


class Examples(NamedTuple):
    """Training and validation rows of some features."""

    features: list[Feature]
    training: ColumnValues
    labels: Values
    out_of_fold: dict[str, Values]
    validation: ColumnValues
    validation_labels: Values
    clusters: Clusters
    validation_clusters: Clusters
    weights: Values
    validation_weights: Values
    is_amount: bool = False  # then the labels are any numbers, and a model predicts their mean

    @property
    def has_plenty_of_rows(self) -> bool:
        return len(self.labels) >= _PLENTY_OF_ROWS

    def of(self, columns: Sequence[int]) -> "Examples":
        at = list(columns)
        return self._replace(
            features=[self.features[i] for i in at], training=self.training[at], validation=self.validation[at]
        )
