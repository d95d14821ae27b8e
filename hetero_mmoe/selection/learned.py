"""Relevances that fit something, on a sample: nearest neighbours, a forest, a model, or a user's own function."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from sklearn import feature_selection, model_selection
from sklearn.base import is_classifier

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.levels import MOST_LEVELS
from hetero_mmoe.selection.sampling import Sample
from hetero_mmoe.tabular import estimators

Columns = Int[np.ndarray, " columns"]
ColumnScores = Float[np.ndarray, " columns"]
_FOLDS = 3
_FEWEST_FOR_NEIGHBOURS = 5


def neighbours(sample: Sample, columns: Columns, seed: int) -> ColumnScores:
    """Mutual information in bits. A column of few values is taken as discrete."""
    if len(sample.target) < _FEWEST_FOR_NEIGHBOURS or (sample.has_classes and np.bincount(sample.target).max() < 2):
        raise InputError("There are too few rows for the relevance `mi_knn`. Choose another.")
    estimate = feature_selection.mutual_info_classif if sample.has_classes else feature_selection.mutual_info_regression
    scores = []
    for column in columns:
        distinct, codes = np.unique(sample.values[:, column], return_inverse=True)
        is_discrete = len(distinct) <= MOST_LEVELS + 1 and len(distinct) < len(codes) / 2
        values = codes if is_discrete else sample.standard(column)
        scores.append(estimate(values[:, None], sample.target, discrete_features=is_discrete, random_state=seed)[0])
    return np.array(scores) / np.log(2)


def forest_importance(sample: Sample, columns: Columns, seed: int) -> ColumnScores:
    """Trees work in float32, so columns are standardised first. They do see the gaps."""
    values = np.stack([sample.standard(column) for column in columns], axis=1, dtype=np.float32)
    values[np.isnan(sample.values[:, columns])] = np.nan
    return estimators.fit_forest(values, sample.target, sample.has_classes, seed).feature_importances_


def model_score(model: Any, sample: Sample, columns: Columns, seed: int) -> ColumnScores:
    """What the model makes of each column alone, cross-validated: 2 AUC - 1, or R²."""
    rows, scoring, splitter = np.arange(len(sample.target)), "r2", model_selection.KFold
    if isinstance(model, str):
        if model in estimators.ONLY_FOR_CLASSES and not sample.has_classes:
            raise InputError(f"The relevance {model!r} needs a target with classes. Choose another.")
        model = estimators.make_estimator(model, sample.has_classes, len(rows), seed)
    if is_classifier(model) != sample.has_classes:
        kind = "has classes" if sample.has_classes else "is continuous"
        raise InputError(f"The target {kind}, which {type(model).__name__} does not fit. Change the model, or `task`.")
    if sample.has_classes:
        sizes = np.bincount(sample.target)
        if (classes := (sizes >= _FOLDS).sum()) < 2:
            raise InputError(f"Cross-validation needs two classes of {_FOLDS} rows. Choose another relevance.")
        rows, splitter = rows[sizes[sample.target] >= _FOLDS], model_selection.StratifiedKFold
        scoring = "roc_auc" if classes == 2 else "roc_auc_ovr"
    options = {"cv": splitter(_FOLDS, shuffle=True, random_state=seed), "scoring": scoring, "error_score": "raise"}
    scores = []
    for column in columns:
        values = sample.standard(column)[rows, None]
        if sample.categorical[column]:
            values = (values == np.unique(values)[None]).astype(float)
        with estimators.limit_threads(values.size):
            scores.append(model_selection.cross_val_score(model, values, sample.target[rows], **options).mean())
    return np.nan_to_num(2 * np.array(scores) - 1 if sample.has_classes else np.array(scores))


def own(function: Callable[..., Any], sample: Sample, columns: Columns) -> ColumnScores:
    """Returns the scores of a user's function. Like scikit-learn's `score_func`, it may return p-values too."""
    result = function(np.stack([sample.filled(column) for column in columns], axis=1), sample.target)
    scores = np.asarray(result[0] if isinstance(result, tuple) else result, float)
    if scores.shape != columns.shape:
        raise InputError(f"The relevance function returned the shape {scores.shape} for {len(columns)} columns.")
    return np.nan_to_num(scores, posinf=1e30)
