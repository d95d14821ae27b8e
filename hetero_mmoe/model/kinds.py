"""Makes the object that a config names: an expert, encoder, attention, mixture, loss or optimizer."""

from typing import Any

from hetero_mmoe.config import ModelConfig, TrainConfig
from hetero_mmoe.errors import InputError
from hetero_mmoe.registry import Role


def build(role: Role, kind: str, config: ModelConfig | TrainConfig, **arguments: Any) -> Any:
    """Returns an instance of a kind's class.

    Its fields come from its own keys, and its `shared_keys` from the section. A field called `config` gets the section
    itself. `arguments` fill the others, such as Flax's `name`.
    """
    chosen = config.find_kind(role, kind)
    if chosen.cls is None:
        raise InputError(f"Training needs the {role} {kind!r} as it was. Register it, or name its file in `imports`.")
    fields = {key: getattr(config, key) for key in chosen.cls.shared_keys} | config.settings_of(chosen)
    if chosen.has_field("config"):
        fields["config"] = config
    return chosen.cls(**fields | arguments)
