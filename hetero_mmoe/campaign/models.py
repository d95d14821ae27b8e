"""Fits a model with scikit-learn and keeps it as plain arrays, which no later version of anything can break."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit

from hetero_mmoe import files
from hetero_mmoe.campaign.features import Feature, design
from hetero_mmoe.errors import InputError

FORMAT_VERSION = 1
Arrays = dict[str, np.ndarray]
Cells = Float[np.ndarray, "columns rows"]
_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class Model:
    kind: str
    features: list[Feature]
    arrays: Arrays
    kept_share: float  # of the non-responders, in training
    id: str | None  # the column to carry through to the scores

    def probabilities(self, values: Cells) -> Float[np.ndarray, " rows"]:
        """Down-sampling multiplied the odds by 1 / `kept_share`, which is undone here."""
        parts = [
            self._logits(values[:, at : at + _ROWS_AT_A_TIME]) for at in range(0, values.shape[1], _ROWS_AT_A_TIME)
        ]
        return expit(np.concatenate(parts) + np.log(self.kept_share))

    def _logits(self, values: Cells) -> Float[np.ndarray, " rows"]:
        arrays = self.arrays
        if self.kind == "naive_bayes":
            return arrays["intercept"] + np.take_along_axis(arrays["evidence"], _codes(self.features, values), 1).sum(0)
        inputs = design(self.features, values)
        if self.kind == "logistic_regression":
            return arrays["intercept"] + inputs @ arrays["weights"]
        leaves = _leaves(arrays, inputs)
        if self.kind == "random_forest":
            return logit(np.clip(leaves.mean(axis=1), 1e-6, 1 - 1e-6))
        return arrays["intercept"] + leaves.sum(axis=1)

    def save(self, path: Path) -> None:
        about = {"format_version": FORMAT_VERSION, "kind": self.kind, "kept_share": self.kept_share, "id": self.id}
        about["features"] = [dataclasses.asdict(feature) for feature in self.features]
        with files.atomic(path) as partial:
            np.savez_compressed(partial, allow_pickle=False, about=json.dumps(about), **self.arrays)


def load_model(path: Path) -> Model:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
            arrays = dict(saved)
        about = json.loads(str(arrays.pop("about")))
        files.check_version(str(path), about["format_version"], FORMAT_VERSION)
        features = [Feature(**feature) for feature in about["features"]]
        return Model(about["kind"], features, arrays, about["kept_share"], about["id"])
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is missing or damaged ({error}). Remove its folder, and run the pipeline again."
        ) from None


def fit_arrays(kind: str, features: Sequence[Feature], values: Cells, labels: np.ndarray, seed: int) -> Arrays:
    from hetero_mmoe.selection import learned  # scoring does without scikit-learn

    if kind == "naive_bayes":
        return _naive_bayes(features, values, labels)
    return arrays_of(learned.fitted(kind, True, design(features, values).astype(float), labels, seed))


def arrays_of(fitted: Any) -> Arrays:
    if hasattr(fitted, "coef_"):
        return {"weights": fitted.coef_[0], "intercept": fitted.intercept_}
    if hasattr(fitted, "estimators_"):
        trees = (tree.tree_ for tree in fitted.estimators_)
        return _joined([(t.children_left, t.children_right, t.feature, t.threshold, t.value[:, 0, 1]) for t in trees])
    keys = "left", "right", "feature_idx", "num_threshold", "value"
    nodes = [tuple(predictor.nodes[key] for key in keys) for (predictor,) in fitted._predictors]
    return _joined(nodes) | {"intercept": fitted._baseline_prediction.ravel()}


def _naive_bayes(features: Sequence[Feature], values: Cells, labels: np.ndarray) -> Arrays:
    """Fits naive Bayes on levels, as few marketing columns are bell-shaped. An unseen level is no evidence."""
    from sklearn.naive_bayes import CategoricalNB

    sizes = [feature.levels.size for feature in features]
    fitted = CategoricalNB(min_categories=sizes).fit(_codes(features, values).T, labels)
    evidence = np.zeros((len(features), max(sizes)))
    for row, feature, (others, responders) in zip(evidence, features, fitted.feature_log_prob_, strict=True):
        row[feature.seen] = (responders - others)[feature.seen]
    return {"evidence": evidence, "intercept": np.diff(fitted.class_log_prior_)}


def _codes(features: Sequence[Feature], values: Cells) -> np.ndarray:
    return np.stack([feature.levels.codes(cells) for feature, cells in zip(features, values, strict=False)], dtype=int)


def _joined(trees: list[tuple[np.ndarray, ...]]) -> Arrays:
    """Returns the trees' nodes in one list. A leaf is its own child, and any other node comes before its children."""
    sizes = [len(tree[0]) for tree in trees]
    left, right, column, threshold, value = map(np.concatenate, zip(*trees, strict=True))
    roots, is_leaf = np.cumsum(sizes) - sizes, left <= 0
    children = np.where(is_leaf[None], np.arange(len(left))[None], np.stack([left, right]) + roots.repeat(sizes)[None])
    return {
        "roots": roots,
        "children": children,
        "column": np.where(is_leaf, 0, column),
        "threshold": threshold,
        "value": value,
    }


def _leaves(trees: Arrays, inputs: Float[np.ndarray, "rows inputs"]) -> Float[np.ndarray, "rows trees"]:
    nodes = np.tile(trees["roots"], (len(inputs), 1))
    while True:
        goes_right = np.take_along_axis(inputs, trees["column"][nodes], axis=1) > trees["threshold"][nodes]
        nodes, before = trees["children"][goes_right.astype(int), nodes], nodes
        if not (nodes > before).any():
            return trees["value"][nodes]
