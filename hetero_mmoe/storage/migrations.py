"""Reads the settings of a run.json or a record.json in today's terms, whatever its format version."""

import dataclasses
from typing import Any

from hetero_mmoe.config import Config, as_dict, built_in_part, filled, flatten, resolve
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.registry import Kinds

# The keys that version 1 did not have, with the values that give its models.
_ADDED_IN_2 = {"model.aggregates": False, "model.exact_values": 0, "model.fm": False, "model.next_item_score": False}
# Those whose default or meaning is not that of version 1.
_CHANGED_IN_2 = (
    *_ADDED_IN_2,
    "model.window_aggregates",
    "model.dropout",
    "model.embedding.buckets",
    "train.restart_tables",
    "train.table_learning_rate",
    "train.table_l2",
)


def saved_config(saved: dict[str, Any], kinds: Kinds) -> Config:
    """Returns the run's config. `kinds` are those of the code that was saved with it."""
    return resolve(_settings(saved), kinds)


def saved_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Every dotted key of today with its value in the run. It runs none of the user's code."""
    built_in = flatten(as_dict(built_in_part(rest := _settings(saved))))
    return built_in | {key: tuple(value) if isinstance(value, list) else value for key, value in rest.items()}


def _settings(saved: dict[str, Any]) -> dict[str, Any]:
    settings = flatten(saved["config"])
    if saved["format_version"] == 1:
        settings |= _ADDED_IN_2 | {"model.window_aggregates": settings.get("model.aggregates", False)}
    return settings


def saved_fitted(run: dict[str, Any]) -> Fitted:
    fitted = Fitted.from_json(run["fitted"])
    if run["format_version"] > 1:
        return fitted
    config = built_in_part(_settings(run))
    buckets, columns, restarts = config.model.embedding.buckets, config.model.width, bool(config.train.restart_tables)
    fields = tuple(
        dataclasses.replace(field, buckets=buckets, columns=columns, restarts=restarts) if field.is_large else field
        for field in fitted.fields
    )
    return dataclasses.replace(fitted, fields=fields)


def as_meant(config: Config, run: dict[str, Any]) -> Config:
    """The command that started a run must resume it. So a default that has changed since yields to the run's value."""
    if run["format_version"] > 1:
        return filled(config, run["chosen"]) if "chosen" in run else config
    given, defaults, saved = flatten(as_dict(config)), flatten(as_dict(Config())), saved_settings(run)
    return resolve(given | {key: saved[key] for key in _CHANGED_IN_2 if given[key] == defaults[key]})
