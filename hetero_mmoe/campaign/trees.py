"""The kinds of trees that campaigns fit, with their parameters."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from hetero_mmoe.campaign.features import Examples, design
from hetero_mmoe.selection.blocks import is_binary
from hetero_mmoe.tabular.sizing import choose_leaf_size
from hetero_mmoe.tabular.trees import LabelledRows, Start, TreeFitter, Trees

SHAPES = (4, 12, 40)  # leaves of a tree
_MOST_ROUNDS = 2000
_GAIN_OF_NOISE = 5
_MANY_FEATURES = 100


def _choose_objective(examples: Examples) -> str:
    if examples.is_amount:
        return "l2"
    return "binary" if is_binary(examples.labels) and is_binary(examples.validation_labels) else "cross_entropy"


class CampaignTrees:
    """Some examples, binned at the first of any number of fits."""

    def __init__(self, examples: Examples, seed: int) -> None:
        self.examples = examples
        self.seed = seed
        self._feature_count = len(examples.features)
        self._loss_unit = (examples.labels.var() or 1) if examples.is_amount else 1

    @property
    def _fitter(self) -> TreeFitter:
        return self._binned[0]

    @property
    def _owners(self) -> list[int]:
        return self._binned[1]

    @functools.cached_property
    def _binned(self) -> tuple[TreeFitter, list[int]]:
        """The fitter, and the feature of each of its inputs."""
        examples = self.examples
        features = examples.features
        rows = len(examples.labels)
        inputs, owners = design(features, examples.training, True, examples.out_of_fold)
        parameters = {
            "objective": _choose_objective(examples),
            "max_bin": 63 if len(features) > _MANY_FEATURES else 255,
            "bin_construct_sample_cnt": 20_000,
            "min_data_in_leaf": choose_leaf_size(rows),
            "min_data_per_group": int(np.clip(rows // 50, 5, 100)),
            "lambda_l2": 5,
            "cat_l2": 20,
            "deterministic": True,
            "force_col_wise": True,
            "feature_pre_filter": False,
        }
        validation_inputs = design(features, examples.validation, True).inputs
        fitter = TreeFitter(
            training=LabelledRows(inputs, examples.labels, examples.weights),
            validation=LabelledRows(validation_inputs, examples.validation_labels, examples.validation_weights),
            categories=[owners.index(i) for i, feature in enumerate(features) if feature.is_category],
            seed=self.seed,
            parameters=parameters,
        )
        return fitter, owners

    def fit_boosted(self, leaves: int, rate: float, rounds: int | None = None, start: Start | None = None) -> Trees:
        """Without a number of `rounds`, it adds trees until the validation rows gain no more."""
        parameters = self._choose_boosting(leaves, rate, rounds)
        return self._fitter.fit_residuals(parameters, start) if start else self._fitter.fit(parameters)

    def fit_to_rank(self) -> Trees:
        """Fits trees whose gains rank the features. With plenty of rows, bagging would only slow that."""
        parameters = self._choose_boosting(leaves=8, rate=0.15, rounds=None)
        if self.examples.has_plenty_of_rows:
            parameters["bagging_fraction"] = 1
        return self._fitter.fit(parameters)

    def _choose_boosting(self, leaves: int, rate: float, rounds: int | None) -> dict[str, float]:
        return {
            "num_leaves": leaves,
            "learning_rate": rate,
            "num_iterations": rounds or _MOST_ROUNDS,
            "early_stopping_round": 0 if rounds else round(2 / rate),
            "early_stopping_min_delta": 1e-5 * self._loss_unit,
            "feature_fraction": 0.4 if self._feature_count >= 10 else 1,
            "bagging_fraction": 0.7,
            "bagging_freq": 1,
            "path_smooth": 10,
        }

    def fit_without_validation(self) -> Trees:
        """With few positives, none can be spared to tell when to stop. So a cut must gain more than most noise."""
        parameters = {
            "num_leaves": 8,
            "learning_rate": 0.06,
            "num_iterations": 160,
            "min_gain_to_split": 4,
            "min_sum_hessian_in_leaf": 2,
            "feature_fraction": 0.5 if self._feature_count >= 4 else 1,
            "bagging_fraction": 0.6,
            "bagging_freq": 1,
        }
        return self._fitter.fit(parameters)

    def fit_faint_signal(self) -> Trees:
        """Fits amounts that are nearly all noise, as effects are. Validation rows could not tell when to stop.

        So the trees are small, their cuts are drawn at random, and a cut must gain more than noise usually does.
        """
        parameters = {
            "num_leaves": 4,
            "learning_rate": 0.07,
            "num_iterations": 200,
            "extra_trees": True,
            "min_data_in_leaf": max(len(self.examples.labels) // 50, 20),
            "min_gain_to_split": 3 * self.examples.labels.var(),
            "bagging_fraction": 0.5,
            "bagging_freq": 1,
        }
        return self._fitter.fit(parameters)

    def fit_forest(self) -> Trees:
        """Its output is the mean of its leaves' rates."""
        parameters = {
            "boosting": "rf",
            "objective": "l2",
            "num_iterations": 100,
            "num_leaves": 63,
            "max_depth": 10,
            "lambda_l2": 0,
            "bagging_fraction": 0.63,
            "bagging_freq": 1,
            "feature_fraction_bynode": len(self._owners) ** -0.5,
        }
        return self._fitter.fit(parameters)

    def fit_quickly(self, samples: Sequence[Sequence[int]]) -> list[Trees]:
        """Fits a few small trees to each sample of the training rows, which is enough to rank the features."""
        parameters = {
            "num_iterations": 40,
            "num_leaves": 6,
            "learning_rate": 0.25,
            "feature_fraction": 0.4 if self._feature_count > _MANY_FEATURES else 1,
        }
        return self._fitter.fit_samples(parameters, samples)

    def sum_gains(self, trees: Trees) -> Float[np.ndarray, " features"]:
        """Returns what each feature's splits gained, beyond what the best split of noise would have."""
        inputs, gains = trees.list_splits()
        gains = gains / self._loss_unit
        beyond_noise = np.maximum(gains - _GAIN_OF_NOISE, gains / 100)
        return np.bincount(np.take(self._owners, inputs), beyond_noise, self._feature_count)
