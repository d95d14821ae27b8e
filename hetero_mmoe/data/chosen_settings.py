"""The settings of a ranker that follow from the log."""

import math
from typing import Any

import numpy as np

from hetero_mmoe.config import UNLIMITED, Config, fill_defaults
from hetero_mmoe.config.keys import LONGEST_WINDOW
from hetero_mmoe.config.presets import PRESETS
from hetero_mmoe.data.batching.segments import cut_training_segments
from hetero_mmoe.data.heavy_users import find_capped_rows
from hetero_mmoe.data.store import Store

_STEPS_AT_FULL_RATE = 1200
_FULL_RATE = 0.003
_LOWEST_RATE = 0.001
_SHORTEST_WINDOW = 64
_LONGEST_CHOSEN_WINDOW = 1024
_MOST_EVENTS_FOR_A_ROW = 128  # that an epoch's passes encode
_STREAMING_LATENTS = 4
_EVENTS_FOR_EACH_SHARING_ROW = 64
_MOST_SHARING_ROWS = 16


def choose_ranker_settings(store: Store, config: Config) -> dict[str, Any]:
    """Returns a value for each key that the data decides. A key that the user has set keeps its own."""
    # A long epoch gets a lower rate. Otherwise the layers drift until they misread the rare ids that came early.
    steps_per_epoch = store.rows("train").stop / config.train.batch_size
    rate = np.clip(_FULL_RATE * _STEPS_AT_FULL_RATE / steps_per_epoch, _LOWEST_RATE, _FULL_RATE)
    choices: dict[str, Any] = {"model.embedding.vocabulary": False, "train.learning_rate": round(float(rate), 4)}
    if config.preset in PRESETS:
        choices |= PRESETS[config.preset].ranker_defaults
    if not (store.description.has_history and config.model.reads_history and config.data.history_length):
        return choices
    if config.model.shared_window and not config.model.keeps_state:
        return choices | {"train.segment_rows": _choose_segment_rows(store, config)}
    if config.model.is_one_pass:
        window = _choose_window(store, config)
        choices |= {"model.window": window, "data.history_length": window, "model.latents": _STREAMING_LATENTS}
    return choices


def _choose_segment_rows(store: Store, config: Config) -> int:
    """Rows that share a timeline save embedding it, but make a batch less varied. That pays for long histories only."""
    lengths = np.minimum(store.history_lengths(store.rows("train")), config.data.history_length)
    return int(np.clip(lengths.mean() // _EVENTS_FOR_EACH_SHARING_ROW, 1, _MOST_SHARING_ROWS))


def _choose_window(store: Store, config: Config) -> int:
    """Returns the events that a candidate attends to. Either of the two keys that limit a history sets the other.

    With neither, the window is the least that holds 99% of the histories. It is halved while passes would be too
    costly, which they are where users have many events and few rows.
    """
    set_keys = config.set_keys
    if "model.window" in set_keys:
        return config.model.window
    if "data.history_length" in set_keys:
        whole_life = min(_round_up(store.history_lengths(slice(None)).max()), LONGEST_WINDOW)
        return whole_life if config.data.history_length == UNLIMITED else min(config.data.history_length, whole_life)

    long_history = np.quantile(store.history_lengths(find_capped_rows(store, "train")), 0.99)
    window = min(_round_up(long_history), _LONGEST_CHOSEN_WINDOW)
    while window > _SHORTEST_WINDOW:
        segments = cut_training_segments(store, fill_defaults(config, {"data.history_length": window}))
        if segments.lengths.sum() <= _MOST_EVENTS_FOR_A_ROW * segments.size.sum():
            break
        window //= 2
    return window


def _round_up(events: float) -> int:
    """Returns the next power of two, and at least the shortest window."""
    return 2 ** math.ceil(math.log2(max(events, _SHORTEST_WINDOW)))
