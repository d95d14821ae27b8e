"""LightGBM, as campaigns use it."""

from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np
from jaxtyping import Float

from hetero_mmoe.campaign.features import Examples, design
from hetero_mmoe.cores import usable_cores

SHAPES = (4, 12, 40)  # leaves of a tree
_FEWEST_CELLS_FOR_THREADS, _MOST_ROUNDS = 500_000, 2000
_GAIN_OF_NOISE = 5


def threads(cells: int) -> int:
    """On few cells, more threads gain nothing, and can stall on a busy machine."""
    return usable_cores() if cells >= _FEWEST_CELLS_FOR_THREADS else 1


class Trees:
    """Some examples, binned once for any number of fits."""

    def __init__(self, examples: Examples, seed: int) -> None:
        features, rows = examples.features, len(examples.labels)
        inputs, self._owners = design(features, examples.training, True, examples.out_of_fold)
        self._settings: dict[str, Any] = {
            "objective": "binary",
            "max_bin": 63 if len(features) > 100 else 255,
            "bin_construct_sample_cnt": 20_000,
            "min_data_in_leaf": int(np.clip(rows // 50, 1, 20)),
            "min_data_per_group": int(np.clip(rows // 50, 5, 100)),
            "lambda_l2": 5,
            "cat_l2": 20,
            "seed": seed,
            "deterministic": True,
            "force_col_wise": True,
            "feature_pre_filter": False,
            "num_threads": threads(inputs.size),
            "verbose": -1,
        }
        codes = [self._owners.index(i) for i, feature in enumerate(features) if feature.is_category]
        self._training = lightgbm.Dataset(inputs, examples.labels, categorical_feature=codes, params=self._settings)
        validation = design(features, examples.validation, True).inputs
        self._validation = self._training.create_valid(validation, examples.validation_labels, params=self._settings)

    def boosted(self, leaves: int, rate: float, rounds: int | None = None) -> lightgbm.Booster:
        """Without a number of `rounds`, it adds trees until the validation rows gain no more."""
        own = {"num_leaves": leaves, "learning_rate": rate, "early_stopping_round": 0 if rounds else round(2 / rate)}
        own |= {"feature_fraction": 0.4 if max(self._owners) >= 9 else 1, "bagging_fraction": 0.7, "bagging_freq": 1}
        own |= {"path_smooth": 10, "early_stopping_min_delta": 1e-5}
        return lightgbm.train(
            self._settings | own, self._training, rounds or _MOST_ROUNDS, None if rounds else [self._validation]
        )

    def forest(self) -> lightgbm.Booster:
        """Its output is the mean of its leaves' rates."""
        own = {"boosting": "rf", "objective": "l2", "num_leaves": 63, "max_depth": 10, "lambda_l2": 0}
        own |= {"bagging_freq": 1, "bagging_fraction": 0.63, "feature_fraction_bynode": len(self._owners) ** -0.5}
        return lightgbm.train(self._settings | own, self._training, 100)

    def quickly_on(self, rows: Sequence[int]) -> lightgbm.Booster:
        own = {"num_leaves": 6, "learning_rate": 0.25}
        return lightgbm.train(self._settings | own, self._training.subset(list(rows), self._settings), 40)

    def gains(self, booster: lightgbm.Booster) -> Float[np.ndarray, " features"]:
        """Returns what each feature's splits gained, beyond what the best split of noise would have."""
        fields = dict[str, list[str]]()
        for key, _, numbers in (line.partition("=") for line in booster.model_to_string().splitlines()):
            if key in ("split_feature", "split_gain"):
                fields.setdefault(key, []).extend(numbers.split())
        inputs, gains = np.array(fields["split_feature"], int), np.array(fields["split_gain"], float)
        beyond = np.maximum(gains - _GAIN_OF_NOISE, gains / 100)
        return np.bincount(np.take(self._owners, inputs), beyond, max(self._owners) + 1)
