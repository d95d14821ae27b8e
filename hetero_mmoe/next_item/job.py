"""Training for a `next_item` task: packed timelines, shared negatives, and validation over the whole catalogue."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int64

from hetero_mmoe.config import Config
from hetero_mmoe.data.fitted import Fitted, fit
from hetero_mmoe.data.heavy_users import capped_rows
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer, ItemCounts, count_items, load_item_counts
from hetero_mmoe.next_item.feed import NextItemFeed
from hetero_mmoe.next_item.loss import build_trainer
from hetero_mmoe.next_item.ranks import Ranks, judged
from hetero_mmoe.next_item.repeat_weights import repeat_weights
from hetero_mmoe.next_item.settings import choose_next_item_settings, in_force
from hetero_mmoe.next_item.top_items import REPEAT_WEIGHTS, TRANSITION_WEIGHTS
from hetero_mmoe.next_item.transition_weights import with_transition_weights
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage.saved_model import Params, best_model
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.job import Job, Validation
from hetero_mmoe.training.step import Trainer

_VALIDATED_SCORES, _FEWEST_VALIDATED = 2**28, 2048


class NextItemJob(Job):
    choose_settings = staticmethod(choose_next_item_settings)

    @staticmethod
    def fit(store: Store, config: Config, folder: Path) -> Fitted:
        return fit(store, config)

    def __init__(self, workdir: Workdir) -> None:
        self.workdir, self._scorer = workdir, CatalogueScorer(workdir, workdir.store)
        self.placement = Placement(workdir.config.train, self._scorer.model)
        self.feed = NextItemFeed(workdir.store, workdir.fitted, workdir.config, self._scorer.catalogue, self.placement)

    def trainer(self, steps: int) -> Trainer:
        rows = len(capped_rows(self.workdir.store, "train"))
        return build_trainer(self._scorer.model, self.workdir.config, steps, rows)

    def validate(self, params: Params) -> Validation:
        """Fits the weights of the users' own items and of transitions first."""
        task = self._scorer.task
        params = jax.device_get(params)
        if not np.isfinite([array.sum() for array in params.values()]).all():
            return Validation.diverged(params)
        ranks = Ranks(self._scorer, params, self._validation_rows, self._counts)
        if self.workdir.config.model.aggregates and (task.repeats or task.engagement):
            ranks.items.weights = repeat_weights(ranks)
        if self.workdir.config.model.aggregates:
            ranks.items.transitions = self._counts.transitions
            ranks.items = with_transition_weights(ranks)
        fitted = {REPEAT_WEIGHTS: ranks.items.weights, TRANSITION_WEIGHTS: ranks.items.transition_weights}
        params = params | {path: jnp.asarray(x) for path, x in fitted.items() if x is not None}
        return self._measure(params, ranks, self._counts)

    def validate_trained(self, params: Params, trained: Workdir) -> Validation:
        saved = best_model(trained.path)
        fitted = {path: saved[path] for path in (REPEAT_WEIGHTS, TRANSITION_WEIGHTS) if path in saved}
        params = jax.device_get(params) | fitted
        counts = load_item_counts(trained)
        return self._measure(params, Ranks(self._scorer, params, self._validation_rows, counts), counts)

    def _measure(self, params: Params, ranks: Ranks, counts: ItemCounts) -> Validation:
        task = self._scorer.task
        rows = self._validation_rows
        found = task.measure(np.ones(len(rows)), ranks.of_model(), np.ones(len(rows)), rows, None)
        said = f"validation HR@10 {found['hr@10']:.4f}, NDCG@10 {found['ndcg@10']:.4f}"
        return Validation(params, {task.name: found}, 1 - (found["ndcg@10"] + found["mrr"]) / 2, said, counts.save)

    @functools.cached_property
    def _counts(self) -> ItemCounts:
        return count_items(self.workdir, capped_rows(self.workdir.store, "train"))

    @functools.cached_property
    def _validation_rows(self) -> Int64[np.ndarray, " rows"]:
        """Those of every so many histories, if there are too many to score against the whole catalogue."""
        store = self.workdir.store
        rows = capped_rows(store, "valid")
        _, history = np.unique(store.impressions["end"][rows], return_inverse=True)
        most = max(_VALIDATED_SCORES // len(store.catalogue), _FEWEST_VALIDATED)
        return rows[history % -(-(history.max() + 1) // most) == 0]

    def list_decisions(self) -> dict[str, Any]:
        return super().list_decisions() | {"settings": in_force(self.workdir.config)}

    def evaluate(self, params: Params) -> tuple[dict[str, Any], dict[str, Scores]]:
        return judged(self._scorer, jax.device_get(params))
