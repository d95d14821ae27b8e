"""The settings of a `next_item` task that follow from the log."""

import math
from typing import Any

import numpy as np

from hetero_mmoe.config import Config, as_dict, filled, flatten
from hetero_mmoe.data.catalogue import training_events
from hetero_mmoe.data.heavy_users import cap_events, capped_rows
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError

_VALIDATIONS, _FEWEST_STEPS = 6, 400


def choose_next_item_settings(store: Store, config: Config) -> dict[str, Any]:
    """Returns a value for each key that the data decides. One that the user has set stays as it is."""
    events = len(cap_events(store, training_events(store)))
    rows = capped_rows(store, "train")
    per_item = len(rows) / len(np.unique(store.impressions[store.description.slot(str(store.description.item))][rows]))
    long_history = np.quantile(store.history_lengths(rows), 0.9, method="nearest")
    window = int(np.clip(2 ** math.ceil(math.log2(long_history + 1)), 16, 64))
    window = filled(config, {"model.window": window}).model.window
    has_latents = config.model.attention == "mla"

    def by_density(sparse: float, dense: float, digits: int) -> float:
        return round(float(np.interp(math.log10(per_item), [1, 2.5], [sparse, dense])), digits)

    choices = {
        "data.history_length": 2 * window,
        "model.width": 64,
        "model.ffn": 128,
        "model.latents": 4,
        "model.window": window,
        "model.reads": 1 if has_latents else 2,  # a second layer stands in for the latents' block
        "model.exact_values": 0,
        "model.embedding.vocabulary": True,
        "model.encoder": "streaming" if has_latents else config.model.encoder,
        "model.dropout": by_density(0.4, 0.15, 2),
        "train.batch_size": int(np.clip(2 ** round(math.log2(events / 200)), 256, 2048)),
        "train.restart_tables": False,
        "train.learning_rate": by_density(0.002, 0.005, 4),
        "train.table_learning_rate": 0.2,
        "train.table_l2": by_density(8, 15, 0),
    }
    epoch = math.ceil(events / filled(config, choices).train.batch_size)
    usual = round(np.interp(math.log10(events), [5.3, 7], [16, 4]))
    choices["train.epochs"] = max(usual, math.ceil(_FEWEST_STEPS / epoch))
    epochs = filled(config, choices).train.epochs
    choices["train.eval_every"] = epoch * math.ceil(epochs / _VALIDATIONS)
    _check(config, filled(config, choices))
    return choices


def in_force(config: Config) -> dict[str, Any]:
    """Returns the values of the keys that depend on the log, whether they were chosen or set."""
    keys: tuple[str, ...] = ("data.history_length", "model.window", "model.dropout", "train.batch_size", "train.epochs")
    keys += ("train.eval_every", "train.learning_rate", "train.table_l2")
    return {key: flatten(as_dict(config))[key] for key in keys}


def _check(given: Config, config: Config) -> None:
    model = config.model
    fits = {
        "model.encoder": filled(given, {"model.encoder": "streaming"}).model.encoder == "streaming",
        "model.attention": model.attention in ("mla", "mha"),
        "model.null_slot": model.null_slot,
        "model.recency": model.recency,
        "data.history_length": config.data.history_length > 1,
        "data.select.k": not config.data.select.k,
        "train.shard_tables": not config.train.shard_tables,
    }
    if unfit := [key for key, fit in fits.items() if not fit]:
        raise InputError(
            f"That value of {unfit[0]} does not go with a `next_item` task. Leave the key out. "
            "docs/recommending.md lists what such a task can be given."
        )
