"""Boosted trees and forests, by LightGBM. Parameters have LightGBM's names, and each caller brings its own."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from jaxtyping import Float, Int, Integer, Shaped

from hetero_mmoe.tabular.leaves import find_leaves, list_leaf_values
from hetero_mmoe.tabular.sizing import choose_threads, fit_side_by_side

Inputs = Float[np.ndarray, "rows inputs"]
Parameters = Mapping[str, Any]
Start = tuple[Float[np.ndarray, " training"], Float[np.ndarray, " validation"]]  # raw scores to boost from
_COST_OF_SHAPLEY_VALUES = 50  # in predictions of one row
_FEWEST_ROWS_BY_COLUMN = 10_000
_MOST_LEAVES_BY_COLUMN = 16  # of the mean tree


class LabelledRows(NamedTuple):
    inputs: Inputs  # NaN is a gap
    targets: Shaped[np.ndarray, " rows"]  # labels or amounts, as the parameter `objective` says
    weights: Float[np.ndarray, " rows"] | None = None


class Trees:
    """A fitted model."""

    def __init__(self, booster: lightgbm.Booster) -> None:
        self._booster = booster

    @classmethod
    def load_without_link(cls, text: str) -> "Trees":
        """Returns stored trees whose predictions skip the objective's link: log odds, say, in place of probabilities.

        LightGBM's own `raw_score` would not do, since it also skips a forest's averaging.
        """
        head, _, rest = text.partition("\nobjective=")
        _, _, tail = rest.partition("\n")
        return cls(lightgbm.Booster(model_str=f"{head}\n{tail}"))

    def to_text(self) -> str:
        return self._booster.model_to_string()

    def count(self) -> int:
        return self._booster.num_trees()

    @property
    def best_round(self) -> int:
        """The round that early stopping went back to, or 0 without early stopping."""
        return self._booster.best_iteration

    @property
    def validation_loss(self) -> float:
        """The objective's loss on the validation rows, at the round that early stopping chose."""
        return float(next(iter(self._booster.best_score["valid_0"].values())))

    def predict(self, inputs: Inputs) -> Float[np.ndarray, " rows"]:
        # With a built-in objective, LightGBM may apply a link function to the sum of the leaves.
        if self._is_quicker_by_column(inputs) and "objective" not in self._dump:
            total = np.zeros(len(inputs))
            for values, reached in zip(self._leaf_values, self._find_leaves(inputs), strict=True):
                total += values.take(reached)
            return total / self.count() if self._dump["average_output"] else total
        return np.asarray(self._booster.predict(inputs, num_threads=choose_threads(inputs.size)))

    def compute_shapley_values(self, inputs: Inputs) -> Inputs:
        """Returns how far each input moves the sum of the trees from its mean over the training rows."""
        threads = choose_threads(inputs.size * _COST_OF_SHAPLEY_VALUES)
        values_and_mean = np.asarray(self._booster.predict(inputs, pred_contrib=True, num_threads=threads))
        return values_and_mean[:, :-1]

    def attribute_along_paths(self, inputs: Inputs) -> Inputs:
        """Approximates the Shapley values at the cost of a prediction, by Saabas's method.

        Each split on a row's path gives its input the change from the mean output above it to the mean below it.
        """
        attributed = np.zeros(inputs.shape[::-1])
        for by_leaf, reached in zip(self._attributions_by_leaf, self._find_leaves(inputs), strict=True):
            for tested in np.flatnonzero(by_leaf.any(axis=0)):
                attributed[tested] += by_leaf[:, tested].take(reached)
        return attributed.T

    @functools.cached_property
    def leaf_count(self) -> int:
        return len(self.list_splits()[0]) + self.count()

    def _is_quicker_by_column(self, inputs: Inputs) -> bool:
        return len(inputs) >= _FEWEST_ROWS_BY_COLUMN and self.leaf_count <= _MOST_LEAVES_BY_COLUMN * self.count()

    def _find_leaves(self, inputs: Inputs) -> Iterable[Integer[np.ndarray, " #rows"]]:
        """Returns each row's leaf, tree by tree."""
        if self._is_quicker_by_column(inputs):
            columns = np.ascontiguousarray(inputs.T, float)
            return (find_leaves(tree["tree_structure"], columns) for tree in self._dump["tree_info"])
        leaves = np.asarray(self._booster.predict(inputs, pred_leaf=True, num_threads=choose_threads(inputs.size)))
        return (np.ascontiguousarray(reached) for reached in leaves.reshape(len(inputs), -1).T)

    @functools.cached_property
    def _dump(self) -> dict[str, Any]:
        return self._booster.dump_model()

    @functools.cached_property
    def _leaf_values(self) -> list[Float[np.ndarray, " leaves"]]:
        return [list_leaf_values(tree) for tree in self._dump["tree_info"]]

    @functools.cached_property
    def _attributions_by_leaf(self) -> list[Float[np.ndarray, "leaves inputs"]]:
        tables = []
        for tree in self._dump["tree_info"]:
            tables.append(np.zeros((tree["num_leaves"], self._booster.num_feature())))
            _attribute_below(tree["tree_structure"], tables[-1])
        return tables

    def list_splits(self) -> tuple[Int[np.ndarray, " splits"], Float[np.ndarray, " splits"]]:
        """Returns the input that each split tests, and what the split gained."""
        numbers: dict[str, list[str]] = {"split_feature": [], "split_gain": []}
        for line in self.to_text().splitlines():
            key, _, values = line.partition("=")
            if key in numbers:
                numbers[key] += values.split()
        return np.array(numbers["split_feature"], int), np.array(numbers["split_gain"], float)


def _attribute_below(node: dict[str, Any], table: Float[np.ndarray, "leaves inputs"]) -> tuple[list[int], int, float]:
    """Adds the splits from a node down to the `table`. Returns the node's leaves, its rows and its mean output."""
    if "leaf_value" in node:
        return [node.get("leaf_index", 0)], max(node.get("leaf_count", 1), 1), node["leaf_value"]
    children = [_attribute_below(node[side], table) for side in ("left_child", "right_child")]
    rows = sum(count for _, count, _ in children)
    mean = sum(count * value for _, count, value in children) / rows
    for leaves, _, value in children:
        table[leaves, node["split_feature"]] += value - mean
    return [leaf for leaves, _, _ in children for leaf in leaves], rows, mean


class TreeFitter:
    """Bins the training rows once, for any number of fits to all of them or to a fold.

    Args:
        training: The rows to learn from.
        validation: The rows that decide when a fit with `early_stopping_round` ends.
        categories: The positions of the inputs that are codes of categories.
        seed: For the sampling of rows and inputs.
        parameters: Those that all fits share, which must include any that concern the binning. They may overrule
            the seed and the number of threads.
    """

    def __init__(
        self,
        training: LabelledRows,
        validation: LabelledRows,
        categories: Sequence[int],
        seed: int,
        parameters: Parameters,
    ) -> None:
        threads = choose_threads(training.inputs.size)
        self._parameters = {"seed": seed, "num_threads": threads, "verbose": -1, **parameters}
        self._training = lightgbm.Dataset(
            training.inputs,
            training.targets,
            weight=training.weights,
            categorical_feature=list(categories),
            params=self._parameters,
        )
        self._validation = self._training.create_valid(
            validation.inputs, validation.targets, weight=validation.weights, params=self._parameters
        )

    def fit(self, parameters: Parameters | None = None, rows: Sequence[int] | None = None) -> Trees:
        """Fits trees with further `parameters`, to the training rows at the positions `rows` or to all."""
        merged = {**self._parameters, **(parameters or {})}
        training = self._training
        if rows is not None:
            training = training.subset(list(rows), self._parameters | {"num_threads": merged["num_threads"]})
        valid_sets = [self._validation] if merged.get("early_stopping_round") else None
        return Trees(lightgbm.train(merged, training, valid_sets=valid_sets))

    def fit_samples(self, parameters: Parameters, samples: Sequence[Sequence[int]]) -> list[Trees]:
        """Fits trees to each sample of the training rows, side by side."""
        self._training.construct()
        return fit_side_by_side(functools.partial(self.fit, {**parameters, "num_threads": 1}), samples)

    def fit_residuals(self, parameters: Parameters, start: Start) -> Trees:
        """Fits trees whose output is to be added to another model's."""
        datasets = self._training, self._validation
        for dataset, scores in zip(datasets, start, strict=True):
            dataset.set_init_score(scores)
        trees = self.fit(parameters)
        for dataset in datasets:  # setting None clears only Python's copy, so the native one is cleared too
            dataset.set_init_score(None).construct().set_field("init_score", None)
        return trees


def list_parameters() -> dict[str, list[str]]:
    """Returns the main name of each parameter, with all its aliases."""
    return lightgbm.basic._ConfigAliases._get_all_param_aliases()
