"""Makes the object that a config names: an expert, encoder, attention, mixture, loss or optimizer."""

import dataclasses
from typing import Any

from hetero_mmoe.config import ModelConfig, TrainConfig
from hetero_mmoe.errors import check_choice
from hetero_mmoe.registry import Role, registered


def build(role: Role, kind: str, config: ModelConfig | TrainConfig, **placement: Any) -> Any:
    """The module, with its fields from `model.KIND` and its `shared_keys` from `model`. `placement` is Flax's."""
    kinds = registered() | {(own.role, own.name): own for own in config.outside}
    found = kinds[role, check_choice(f"The {role}", kind, [name for own, name in kinds if own == role])]
    cls, settings = found.cls, {key: getattr(config, key) for key in found.cls.shared_keys}
    if found.code or found in config.outside:
        settings |= dict(found.settings)
    elif dataclasses.is_dataclass(section := getattr(config, kind, None)):
        settings |= vars(section)
    if any(field.name == "config" for field in dataclasses.fields(cls)):
        settings["config"] = config
    return cls(**settings | placement)
