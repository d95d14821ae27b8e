"""Training for the tasks that impressions have labels for."""

import dataclasses
from typing import Any

import numpy as np

from hetero_mmoe.next_item.ranks import with_next_item_task
from hetero_mmoe.scoring.scorer import ranker, scorer
from hetero_mmoe.scoring.suspects import doubt_tasks
from hetero_mmoe.scoring.task_metrics import Scores, combined_loss, constant_warnings, metrics_by_task
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tasks import scores_of
from hetero_mmoe.training.calibration import calibrated
from hetero_mmoe.training.feed import feed
from hetero_mmoe.training.job import Validated
from hetero_mmoe.training.losses import LOSSES
from hetero_mmoe.training.step import Trainer


class RankingJob:
    def __init__(self, workdir: Workdir) -> None:
        self._workdir, self._store, self._config = workdir, workdir.store, workdir.config.train
        self._scorer = scorer(workdir, self._store)
        self.placement = self._scorer.placement
        scored = dataclasses.replace(self._store, impressions=self._scorer.log.impressions)
        self.feed = feed(scored, workdir.fitted, workdir.config, self.placement, self._scorer.batcher.counts)

    def trainer(self, steps: int) -> Trainer:
        rows, shares = (
            self._store.rows("train").stop,
            [x["shares"] for x in self._workdir.fitted.training_only.values()],
        )
        return Trainer(ranker(self._workdir), self._config, steps, rows, LOSSES[self._config.loss], shares)

    def validated(self, params: Params) -> Validated:
        return self._measure(calibrated(params, self._workdir, self._scorer))

    def validate_start(self, params: Params, start: Workdir) -> Validated:
        return self._measure(params)

    def _measure(self, params: Params) -> Validated:
        rows, tasks = self._store.rows("valid"), self._workdir.tasks
        if not np.isfinite(logits := self._scorer.logits(params, rows)).all():
            return Validated(params, {}, np.nan, "")
        found = metrics_by_task(self._store, rows, scores_of(tasks, logits))
        weights = self._config.task_weights
        loss = combined_loss(self._store, rows, found, weights)
        trained = {name: task.get("auc") for name, task in found.items() if weights.get(name, 1)}
        aucs = "".join(f", {name} AUC {auc:.4f}" for name, auc in trained.items() if auc is not None)
        return Validated(params, found, loss, f"validation loss {loss:.4f}{aucs}")

    def judged(self, params: Params) -> tuple[dict[str, Any], dict[str, Scores]]:
        store = self._store
        scores = {split: self._scorer.scores(params, store.rows(split)) for split in ("valid", "test")}
        found = {split: metrics_by_task(store, store.rows(split), own) for split, own in scores.items()}
        warnings = constant_warnings(store, found["valid"], self._config.task_weights)
        warnings += doubt_tasks(store, self._workdir.config.data.exclude, "test", found["test"])
        results = found | {"warnings": warnings}
        return with_next_item_task(results, self._workdir, store), scores
