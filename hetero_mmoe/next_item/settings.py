"""The settings of a `next_item` task that follow from the log."""

import math
import operator
from typing import Any

import numpy as np

from hetero_mmoe.config import Config, fill_defaults
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.data.heavy_users import cap_events, find_capped_rows
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.catalogue import find_training_events

DEFAULT_ENCODER = "streaming"  # which stands for `WindowEncoder`, with either attention

_VALIDATIONS = 6
_FEWEST_STEPS = 400
_SHOWN_KEYS = (
    "data.history_length",
    "model.window",
    "model.dropout",
    "train.batch_size",
    "train.epochs",
    "train.eval_every",
    "train.learning_rate",
    "train.table_l2",
)


def choose_next_item_settings(store: Store, config: Config) -> dict[str, Any]:
    """Returns a value for each key that the data decides. One that the user has set stays as it is."""
    choices = _choose_model(store, config) | _choose_regularisation(store)
    choices |= _choose_schedule(store, config)
    _check_settings(fill_defaults(config, choices))
    return choices


def list_settings(config: Config) -> dict[str, Any]:
    """Returns the values of the keys that depend on the log, whether they were chosen or set."""
    return {key: operator.attrgetter(key)(config) for key in _SHOWN_KEYS}


def _choose_model(store: Store, config: Config) -> dict[str, Any]:
    """The window is the least power of two, from 16 to 64, that holds nine histories in ten."""
    long_history = np.quantile(store.history_lengths(find_capped_rows(store, "train")), 0.9, method="nearest")
    window = int(np.clip(2 ** math.ceil(math.log2(long_history + 1)), 16, 64))
    window = fill_defaults(config, {"model.window": window}).model.window
    has_latents = config.model.attention == "mla"
    return {
        "data.history_length": 2 * window,
        "model.width": 64,
        "model.ffn": 128,
        "model.latents": 4,
        "model.window": window,
        "model.reads": 1 if has_latents else 2,  # a second layer stands in for the latents' block
        "model.exact_values": 0,
        "model.embedding.vocabulary": True,
    }


def _choose_regularisation(store: Store) -> dict[str, Any]:
    """Interpolates between the values for a sparse log, with 10 targets an item, and for a dense one, with 300."""
    items = store.impressions[item_slot(store.description)][find_capped_rows(store, "train")]
    targets_per_item = len(items) / len(np.unique(items))

    def interpolate(sparse: float, dense: float, digits: int) -> float:
        return round(float(np.interp(math.log10(targets_per_item), [1, 2.5], [sparse, dense])), digits)

    return {
        "model.dropout": interpolate(0.4, 0.15, digits=2),
        "train.restart_tables": False,
        "train.learning_rate": interpolate(0.002, 0.005, digits=4),
        "train.table_learning_rate": 0.2,
        "train.table_l2": interpolate(8, 15, digits=0),
    }


def _choose_schedule(store: Store, config: Config) -> dict[str, Any]:
    """Each value follows from the one before, as the user set it or else as it was chosen."""
    events = len(cap_events(store, find_training_events(store)))
    choices = {"train.batch_size": int(np.clip(2 ** round(math.log2(events / 200)), 256, 2048))}
    steps_per_epoch = math.ceil(events / fill_defaults(config, choices).train.batch_size)

    usual_epochs = round(np.interp(math.log10(events), [5.3, 7], [16, 4]))
    choices["train.epochs"] = max(usual_epochs, math.ceil(_FEWEST_STEPS / steps_per_epoch))
    epochs = fill_defaults(config, choices).train.epochs

    choices["train.eval_every"] = steps_per_epoch * math.ceil(epochs / _VALIDATIONS)
    return choices


def _check_settings(config: Config) -> None:
    model = config.model
    is_allowed = {
        "model.encoder": model.encoder != "none",
        "data.history_length": config.data.history_length > 1,
        "data.select.k": not config.data.select.k,
        "train.shard_tables": not config.train.shard_tables,
    }
    if model.encoder == DEFAULT_ENCODER:
        is_allowed["model.attention"] = model.attention in ("mla", "mha")
        is_allowed["model.null_slot"] = model.null_slot
        is_allowed["model.recency"] = model.recency
    for key, allowed in is_allowed.items():
        if allowed:
            continue
        if key in config.from_preset and key not in config.given:
            raise InputError(f"The preset {config.preset!r} sets {key} for a ranker, and the task is `next_item`.")
        raise InputError(
            f"That value of {key} does not go with a `next_item` task. Leave the key out. "
            "docs/recommending.md lists what such a task can be given."
        )
