"""Reads the settings of a run.json, a record.json or an export in today's terms, whatever its format version."""

import dataclasses
from typing import Any

from hetero_mmoe import registry
from hetero_mmoe.config import Config, TrainConfig, flatten, resolve, resolve_plain_keys
from hetero_mmoe.config.keys import DEFAULTS
from hetero_mmoe.data.fitted import Fitted

# Keys whose default is not what a run did before the key existed, with the values that give such a run's model.
BEFORE_THE_KEY_EXISTED = {
    "model.item_counts": False,
    "model.matching_start": False,
    "model.own_losses": False,
    "model.shared_window": False,
    "model.target_product": False,  # which the preset `published` sets
    "train.temperature_scaling": False,
}
# The keys that version 1 did not have, with the values that give its models.
_ADDED_IN_2 = {"model.aggregates": False, "model.exact_values": 0, "model.fm": False, "model.next_item_score": False}
# The defaults of version 1 that are not today's.
_DEFAULTS_OF_1 = _ADDED_IN_2 | {
    "model.dropout": 0.2,
    "model.embedding.buckets": 2**15,
    "train.restart_tables": True,
    "train.table_learning_rate": 0.03,
    "train.table_l2": 1.0,
}


def read_saved_config(saved: dict[str, Any], kinds: registry.Kinds) -> Config:
    """Returns the config of a trained model. `kinds` are those of the code that was saved with it.

    Scoring needs neither the loss nor the optimizer. So one whose code is absent or edited is kept without a class.
    """
    kinds = registry.list_users_kinds() | kinds
    for (role, name), code in list_saved_codes(saved).items():
        kind = kinds.get((role, name))
        if role in TrainConfig.roles and not (kind and (kind.program or kind.code == code)):
            kinds[role, name] = registry.Kind(role, name, code)
    settings = read_saved_settings(saved)
    return resolve(settings, kinds, inherited=settings)


def list_saved_codes(saved: dict[str, Any]) -> dict[tuple[Any, str], str]:
    """Returns the checksum of each of the user's kinds, by role and name. The first release saved none."""
    codes = {}
    for label, code in saved.get("kinds", {}).items():
        role, _, name = label.partition(" ")
        codes[role, name] = code
    return codes


def read_saved_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns every plain key of today, and the saved keys of kinds, with their values. It runs no kind's code."""
    settings = {
        key: tuple(value) if isinstance(value, list) else value for key, value in flatten(saved["config"]).items()
    }
    if saved["format_version"] == 1:
        settings |= _ADDED_IN_2 | {"model.window_aggregates": settings.get("model.aggregates", False)}
    return DEFAULTS | BEFORE_THE_KEY_EXISTED | settings | _rename_encoder(saved)


def read_given_keys(record: dict[str, Any]) -> list[str]:
    """Returns the keys that were set for an experiment's run.

    Early records have only the values. There, a key counts as set unless it has the default of its time.
    """
    if "given" in record:
        return record["given"]
    defaults = DEFAULTS | BEFORE_THE_KEY_EXISTED | {"model.encoder": "joint"}
    if record["format_version"] == 1:
        defaults |= _DEFAULTS_OF_1
    return [key for key, value in read_saved_settings(record).items() if key not in defaults or value != defaults[key]]


def read_saved_choices(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that the data chose for the keys which the user might have left out."""
    return saved.get("chosen", {}) | _rename_encoder(saved)


def _rename_encoder(saved: dict[str, Any]) -> dict[str, str]:
    """Before version 4, a recommender always had the streaming encoder, but stored `joint` if its attention was mha."""
    fitted = saved.get("fitted", {})
    is_recommender = fitted.get("capacities") and not fitted.get("has_counts")
    return {"model.encoder": "streaming"} if saved["format_version"] < 4 and is_recommender else {}


def read_saved_fitted(saved: dict[str, Any]) -> Fitted:
    fitted = Fitted.from_json(saved["fitted"])
    if saved["format_version"] > 1:
        return fitted
    # In version 1, all large tables had the config's size and schedule.
    config = resolve_plain_keys({key: value for key, value in read_saved_settings(saved).items() if key in DEFAULTS})
    table: dict[str, Any] = {
        "buckets": config.model.embedding.buckets,
        "columns": config.model.width,
        "restarts": bool(config.train.restart_tables),
    }
    fields = tuple(dataclasses.replace(field, **table) if field.is_large else field for field in fitted.fields)
    return dataclasses.replace(fitted, fields=fields)
