"""The next-item model as a stage of a ranker: it is trained first, and the ranker reads its scores as two fields.

Each method imports what it needs, since most rankers have no such model, and scoring needs no training code.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from hetero_mmoe.config import Config
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.next_item.pretraining import add_pretraining, open_next_item_workdir
from hetero_mmoe.plugins import Stage
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir
from hetero_mmoe.training.step_schedule import StepSchedule


class NextItemStage(Stage):
    def fit(self, fitted: Fitted, store: Store, config: Config, folder: Path) -> Fitted:
        steps_per_epoch = math.ceil(store.rows("train").stop / config.train.batch_size)
        rankers_steps = StepSchedule(config.train, steps_per_epoch, restarting=False).last_step
        return add_pretraining(fitted, store, config, rankers_steps)

    def train(self, workdir: Workdir) -> None:
        if workdir.fitted.pretraining and not (workdir.path / NEXT_ITEM / "metrics.json").exists():
            from hetero_mmoe.next_item.pretraining_job import pretrain

            pretrain(open_next_item_workdir(workdir))

    def add_columns(self, workdir: Workdir, log: Log, rows: Int[np.ndarray, " rows"] | None) -> Log:
        if not workdir.fitted.pretraining:
            return log
        from hetero_mmoe.next_item.ranker_scores import add_next_item_scores

        return add_next_item_scores(workdir, log, rows)

    def add_metrics(self, workdir: Workdir, store: Store, metrics: dict[str, Any]) -> dict[str, Any]:
        if not workdir.fitted.pretraining:
            return metrics
        from hetero_mmoe.next_item.results import add_next_item_results

        return add_next_item_results(metrics, workdir, store)
