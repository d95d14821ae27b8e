"""A fitted model: trees in LightGBM's text format, or plain arrays."""

import dataclasses
import functools
from typing import Protocol

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit

from hetero_mmoe.campaign.as_of import AsOf
from hetero_mmoe.campaign.features import ColumnValues, Feature, Values, design
from hetero_mmoe.tabular.trees import Trees

_ROWS_AT_A_TIME = 1 << 15
_MOST_EXACT_LEAF_VISITS = 300_000_000


class Scorer(Protocol):
    """What a model of any kind must tell, for people to be read and listed with their reasons."""

    @property
    def features(self) -> list[Feature]: ...
    @property
    def id(self) -> str | None: ...
    @property
    def as_of(self) -> AsOf | None: ...
    @property
    def date_order(self) -> str | None: ...
    @property
    def gives_reasons(self) -> bool: ...
    def contributions(self, values: ColumnValues) -> Float[np.ndarray, "rows features"]: ...


@dataclasses.dataclass(frozen=True)
class Model:
    """Trees, a sum of terms, or the `average` of both in log odds.

    Its `arrays` may have a `calibration`: the knots of a piecewise-linear map of its log odds. A model of an amount
    has `amounts` too: the two that a share of 0 and of 1 stand for.
    """

    kind: str
    features: list[Feature]
    arrays: dict[str, np.ndarray]
    trees: str = ""
    id: str | None = None  # the column to carry through to the scores
    as_of: AsOf | None = None
    gives_reasons: bool = True  # a model of format 1 does not know its training rows well enough
    date_order: str | None = None  # `day_first` or `month_first`, if the training table's dates showed one

    def probabilities(self, values: ColumnValues) -> Values:
        """Returns the expected labels, which may be amounts."""
        logits = self.logits(values)
        shares = expit(np.interp(logits, *self.arrays["calibration"]) if "calibration" in self.arrays else logits)
        low, high = self.arrays.get("amounts", (0, 1))
        return low + (high - low) * shares

    def logits(self, values: ColumnValues) -> Values:
        return np.concatenate([self._logits(part) for part in _parts(values)])

    def _logits(self, values: ColumnValues) -> Values:
        members = []
        if "intercept" in self.arrays:
            members.append(self.arrays["intercept"] + self._terms(values).sum(axis=1))
        if self.trees:
            outputs = self._trees.predict(design(self.features, values, True).inputs)
            members.append(logit(np.clip(outputs, 1e-6, 1 - 1e-6)) if self.kind == "random_forest" else outputs)
        return np.mean(members, axis=0)

    def contributions(self, values: ColumnValues) -> Float[np.ndarray, "rows features"]:
        """Returns how far each feature moves each row from the mean of the training rows: their Shapley values.

        For trees and many rows, those would take minutes, and are approximated.
        """
        is_exact = not self.trees or values.shape[1] * self._trees.leaf_count <= _MOST_EXACT_LEAF_VISITS
        return np.concatenate([self._contributions(part, is_exact) for part in _parts(values)])

    def _contributions(self, values: ColumnValues, is_exact: bool) -> Float[np.ndarray, "rows features"]:
        members = []
        if "intercept" in self.arrays:
            members.append(self._terms(values) - self.arrays["means"][None])
        if self.trees:
            inputs, owners = design(self.features, values, True)
            averaged = self._trees.count() if self.kind == "random_forest" else 1
            attribute = self._trees.compute_shapley_values if is_exact else self._trees.attribute_along_paths
            members.append(_by_feature(attribute(inputs) / averaged, owners))
        return np.mean(members, axis=0)

    def centred(self, training: ColumnValues) -> "Model":
        """Returns a model that is a sum of terms, with their means."""
        means = self._terms(training[:, :: -(-training.shape[1] // _ROWS_AT_A_TIME)]).mean(axis=0)
        return dataclasses.replace(self, arrays=self.arrays | {"means": means})

    def _terms(self, values: ColumnValues) -> Float[np.ndarray, "rows features"]:
        if self.kind == "naive_bayes":
            return np.take_along_axis(self.arrays["evidence"], level_codes(self.features, values), 1).T
        inputs, owners = design(self.features, values, False)
        return _by_feature(inputs * self.arrays["weights"][None], owners)

    @functools.cached_property
    def _trees(self) -> Trees:
        """They predict log odds, or a forest's mean rate."""
        return Trees.load_without_link(self.trees)


def level_codes(features: list[Feature], values: ColumnValues) -> np.ndarray:
    return np.stack([feature.levels.codes(cells) for feature, cells in zip(features, values, strict=False)], dtype=int)


def _parts(values: ColumnValues) -> list[ColumnValues]:
    return [values[:, at : at + _ROWS_AT_A_TIME] for at in range(0, values.shape[1], _ROWS_AT_A_TIME)]


def _by_feature(terms: Float[np.ndarray, "rows inputs"], owners: list[int]) -> Float[np.ndarray, "rows features"]:
    return np.add.reduceat(terms, np.unique(owners, return_index=True)[1], axis=1)
