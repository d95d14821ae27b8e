"""The settings of a run.

keys.py        every plain key, with its type, range, default and meaning, as frozen dataclasses
sections.py    their base classes, and the functions that list, nest and replace their values
presets/       published models by name
editable.py    the ConfigDict that a config file edits
resolving.py   checks what the user gave, and makes a `Config` of it
"""

# ruff: noqa: F401  (`__all__` has only the public names, and the package imports the others from here too)
from hetero_mmoe.config.editable import default_config, flatten
from hetero_mmoe.config.keys import (
    UNLIMITED,
    Combiner,
    Config,
    DataConfig,
    EmbeddingConfig,
    ModelConfig,
    SimulatorConfig,
    TrainConfig,
)
from hetero_mmoe.config.resolving import Settings, fill_defaults, resolve, resolve_plain_keys
from hetero_mmoe.config.sections import as_dict
from hetero_mmoe.schema import NotEmpty, Range

__all__ = ["Config", "ModelConfig", "Range", "default_config", "resolve"]
