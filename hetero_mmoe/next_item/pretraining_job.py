"""Training for the next-item model whose scores a ranker reads."""

import jax
import jax.numpy as jnp
import numpy as np

from hetero_mmoe.data.catalogue import item_columns
from hetero_mmoe.next_item.job import NextItemJob
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.training.job import Validated

_TYPICAL_USERS = 256


class PretrainingJob(NextItemJob):
    def validated(self, params: Params) -> Validated:
        """Adds the anchors of `next_item_scores`. The loss is always 0, so the latest model is kept."""
        store, random, params = self._workdir.store, np.random.default_rng(0), jax.device_get(params)
        training, (drawn, log_draws) = store.rows("train"), self.feed.negatives(random)
        rows, latest = np.sort(random.integers(training.stop, size=_TYPICAL_USERS)), self.feed.latest
        anchors = {
            "anchors/users": self._scorer.users(params, *(store.impressions[x][rows] for x in ("start", "end"))),
            "anchors/items": self._scorer.item_vectors(
                params, len(drawn), lambda at: item_columns(store, store.catalogue[drawn[at]], latest)
            ),
            "anchors/log_draws": log_draws,
        }
        found = Validated(params, {}, 0, "the next-item model is saved")
        if len(store) > training.stop:
            found = super().validated(params)
        is_finite = np.isfinite([found.loss, *(array.sum() for array in anchors.values())]).all()
        return found._replace(params=found.params | jax.tree.map(jnp.asarray, anchors), loss=0 if is_finite else np.nan)
