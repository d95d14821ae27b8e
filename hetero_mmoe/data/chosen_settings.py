"""The settings of a ranker that follow from the log."""

from typing import Any

import numpy as np

from hetero_mmoe.config import Config
from hetero_mmoe.data.store import Store

_STEPS_AT_FULL_RATE = 1200
_FULL_RATE = 0.003
_LOWEST_RATE = 0.001


def choose_ranker_settings(store: Store, config: Config) -> dict[str, Any]:
    """Returns a value for each key that the data decides. A key that the user has set keeps its own."""
    # A long epoch gets a lower rate. Otherwise the layers drift until they misread the rare ids that came early.
    steps_per_epoch = store.rows("train").stop / config.train.batch_size
    rate = np.clip(_FULL_RATE * _STEPS_AT_FULL_RATE / steps_per_epoch, _LOWEST_RATE, _FULL_RATE)
    return {"model.embedding.vocabulary": False, "train.learning_rate": round(float(rate), 4)}
