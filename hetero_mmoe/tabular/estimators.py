"""scikit-learn's models, by the names that users choose them by. Scoring a stored model never imports this."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped
from sklearn import ensemble, linear_model, naive_bayes
from threadpoolctl import threadpool_limits

from hetero_mmoe.cores import usable_cores
from hetero_mmoe.tabular.sizing import choose_leaf_size, choose_threads

ONLY_FOR_CLASSES = ("logistic_regression", "naive_bayes")


def make_estimator(name: str, has_classes: bool, rows: int, seed: int) -> Any:
    """Returns an unfitted model for about that many rows. Without `has_classes`, the target is an amount."""
    leaf_size = choose_leaf_size(rows)
    match name:
        case "logistic_regression" if has_classes:
            return linear_model.LogisticRegression(max_iter=1000)
        case "naive_bayes" if has_classes:
            return naive_bayes.GaussianNB()
        case "random_forest":
            forest = ensemble.RandomForestClassifier if has_classes else ensemble.RandomForestRegressor
            return forest(100, max_depth=10, min_samples_leaf=leaf_size, max_features="sqrt", random_state=seed)
        case "gradient_boosting":
            boosting = (
                ensemble.HistGradientBoostingClassifier if has_classes else ensemble.HistGradientBoostingRegressor
            )
            return boosting(
                max_depth=4, learning_rate=0.07, min_samples_leaf=leaf_size, early_stopping=False, random_state=seed
            )
    raise ValueError(f"There is no model {name!r} for this target.")


def limit_threads(cells: int) -> AbstractContextManager[Any]:
    """Returns a context for fitting and applying models to that many cells. It acts on boosting."""
    limits: AbstractContextManager[Any] = threadpool_limits(choose_threads(cells), "openmp")
    return limits


def fit_forest(
    inputs: Float[np.ndarray, "rows inputs"], targets: Shaped[np.ndarray, " rows"], has_classes: bool, seed: int
) -> Any:
    """Grows the trees on all cores. The forest then predicts on one, so that its sums have a fixed order."""
    forest = make_estimator("random_forest", has_classes, len(inputs), seed)
    with warnings.catch_warnings():  # its threads race on the warning filters, which are therefore put back
        forest.set_params(n_jobs=usable_cores()).fit(inputs, targets)
    return forest.set_params(n_jobs=1)
