"""Training for the next-item model whose scores a ranker reads."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.catalogue import item_columns
from hetero_mmoe.data.clock import format_time
from hetero_mmoe.devices import cluster
from hetero_mmoe.next_item.anchors import ANCHORS
from hetero_mmoe.next_item.job import NextItemJob
from hetero_mmoe.next_item.log_encoder import Histories
from hetero_mmoe.storage import files
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.job import Validation
from hetero_mmoe.training.loop import run_loop
from hetero_mmoe.training.run import Run

_TYPICAL_USERS = 256


def pretrain(workdir: Workdir) -> None:
    """Trains the model, or goes on from its last checkpoint. Its metrics.json marks it as finished."""
    cluster.run_on_leader(lambda: workdir.path.mkdir(exist_ok=True))
    run = Run(PretrainingJob(workdir))
    run_loop(run)
    cluster.run_on_leader(lambda: files.write_json(workdir.path / "metrics.json", {"train": run.summarise()}))


class PretrainingJob(NextItemJob):
    def describe(self) -> Iterator[str]:
        store = self.workdir.store
        times = store.impressions["time"][store.rows("train")]
        until = format_time(int(times.max()), store.description.timezone)
        yield f"First, a next-item model learns from {len(times):,} events, up to {until}. The ranker follows."
        yield from super().describe()

    def validate(self, params: Params) -> Validation:
        """The loss is always 0, so that the latest model is kept, and no later event has a say in which."""
        store = self.workdir.store
        params = jax.device_get(params)
        anchors = self._draw_anchors(params)
        if len(store) > store.rows("train").stop:
            validation = super().validate(params)
        else:
            validation = Validation(params, {}, 0, "the next-item model is saved")
        are_anchors_finite = all(np.isfinite(array).all() for array in anchors.values())
        if not (are_anchors_finite and np.isfinite(validation.loss)):
            return Validation.diverged(params)
        return validation._replace(params=validation.params | jax.tree.map(jnp.asarray, anchors), loss=0)

    def _draw_anchors(self, params: Params) -> Params:
        """Returns the samples of users and items that stand in for all of them in `next_item_scores`."""
        store = self.workdir.store
        random = np.random.default_rng(0)
        drawn, log_draws = self.feed.negatives.draw(random)
        rows = np.sort(random.integers(store.rows("train").stop, size=_TYPICAL_USERS))

        def get_columns(positions: np.ndarray) -> Columns:
            return item_columns(store, store.catalogue[drawn[positions]], self.feed.table_time)

        return {
            f"{ANCHORS}/users": self._scorer.encode_users(params, Histories.of_rows(store, rows)),
            f"{ANCHORS}/items": self._scorer.embed_items(params, len(drawn), get_columns),
            f"{ANCHORS}/log_draws": log_draws,
        }
