"""The ConfigDict that a config file edits. It shows every default, and knows which keys were assigned to."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from hetero_mmoe import registry
from hetero_mmoe.config.keys import Config
from hetero_mmoe.config.sections import as_plain_dict


class EditableConfig(ConfigDict):
    """A section of the config. An assignment counts as giving a key, whatever its value is."""

    @classmethod
    def from_defaults(cls, defaults: Mapping[str, Any]) -> "EditableConfig":
        section = cls(type_safe=False)
        for name, value in defaults.items():
            section[name] = cls.from_defaults(value) if isinstance(value, dict) else value
        section.untouched.update(name for name, value in defaults.items() if not isinstance(value, dict))
        return section

    @property
    def untouched(self) -> set[str]:
        """The keys that still have their defaults. It is kept in `__dict__`, as any attribute would become a key."""
        return self.__dict__.setdefault("_untouched", set())

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.untouched.discard(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """ConfigDict makes a copy by assigning to every key."""
        super().__setstate__(state)
        self.__dict__.update(_untouched=set(state.get("_untouched", ())), _roles=state.get("_roles", ()))

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or name in self._unopened_kinds()

    def __getitem__(self, name: str) -> Any:
        """A built-in kind's keys are added when they are first asked for, since that needs its class and JAX."""
        role = self._unopened_kinds().get(name)
        if role:
            keys = registry.load_built_in(role, name).keys
            with self.unlocked():
                self[name] = self.from_defaults({field: key.default for field, key in keys.items()})
        return super().__getitem__(name)

    def _unopened_kinds(self) -> dict[str, registry.Role]:
        roles = self.__dict__.get("_roles", ())
        return {name: role for role in roles for name in registry.list_names(role, {}) if name not in self._fields}


def default_config() -> ConfigDict:
    """Returns the defaults, for a config file to edit. Mistakes in it are reported by `resolve`."""
    defaults = Config()
    config = EditableConfig.from_defaults(as_plain_dict(defaults))
    for name, section in defaults.sections_with_kinds.items():
        vars(config[name])["_roles"] = section.roles
    return config


def flatten(nested: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns {"a": {"b": 1}} into {"a.b": 1}. Of a `default_config()`, it returns only the keys that were assigned."""
    untouched = nested.untouched if isinstance(nested, EditableConfig) else ()
    flat = {}
    for name, value in nested.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        elif name not in untouched:
            flat[f"{prefix}{name}"] = value
    return flat
