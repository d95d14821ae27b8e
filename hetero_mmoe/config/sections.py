"""What every section of a config has in common, and the functions that walk its keys. keys.py declares those."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from hetero_mmoe import registry
from hetero_mmoe.errors import check_choice
from hetero_mmoe.registry import Key, Kind, Role

if TYPE_CHECKING:
    from hetero_mmoe.config.keys import Config

NO_KEY = {"is_key": False}  # the metadata of a field that no flag can set


@dataclass(frozen=True, kw_only=True)
class Section:
    """A group of keys, such as those under `train`.

    Attributes:
        named_arguments: The keys in a call like `ModelConfig(width=32)`. They count as given even at their defaults.
    """

    named_arguments: tuple[str, ...] = field(default=(), compare=False, repr=False, metadata=NO_KEY)

    def __new__(cls, *_: Any, **arguments: Any) -> Self:
        section = super().__new__(cls)
        # `dataclasses.replace` passes every field, and this one among them.
        vars(section)["_names_in_call"] = arguments.get("named_arguments", tuple(arguments))
        return section

    def __post_init__(self) -> None:
        vars(self)["named_arguments"] = vars(self).pop("_names_in_call")


@dataclass(frozen=True, kw_only=True)
class SectionWithKinds(Section):
    """A section whose keys choose kinds, such as `model.encoder`.

    Attributes:
        users_kinds: The user's own kinds, among those chosen.
        kind_settings: The values that differ from a chosen kind's defaults, by `KIND.FIELD`.
    """

    roles: ClassVar[tuple[Role, ...]]
    users_kinds: tuple[Kind, ...] = field(default=(), metadata=NO_KEY)
    kind_settings: dict[str, Any] = field(default_factory=dict, hash=False, metadata=NO_KEY)

    def list_choices(self) -> Iterator[tuple[str, Role, str]]:
        """Yields the key, the role and the name of each kind that a plain key chooses."""
        raise NotImplementedError

    def find_kind(self, role: Role, name: str) -> Kind:
        """Returns a kind with its class. For a built-in one, that imports JAX."""
        users_kinds = registry.list_users_kinds() | {(kind.role, kind.name): kind for kind in self.users_kinds}
        if (role, name) in users_kinds:
            return users_kinds[role, name]
        check_choice(f"The {role}", name, registry.list_names(role, users_kinds))
        return registry.load_built_in(role, name)

    def list_kinds(self) -> list[Kind]:
        """Returns the chosen kinds."""
        return [self.find_kind(role, name) for _, role, name in self.list_choices()]

    def list_keys_of(self, kind: Kind) -> dict[str, Key]:
        """Returns a kind's keys by field. One that is named like a plain key has none, as that name is taken."""
        return {} if kind.name in self.__dataclass_fields__ else kind.keys

    def settings_of(self, kind: Kind) -> dict[str, Any]:
        """Returns the values of a kind's keys, by field."""
        settings = {name: key.default for name, key in self.list_keys_of(kind).items() if key.has_default}
        for key, value in self.kind_settings.items():
            kind_name, _, name = key.rpartition(".")
            if kind_name == kind.name and kind.has_field(name):  # kinds of two roles may share a name
                settings[name] = value
        return settings

    if not TYPE_CHECKING:  # or a type checker would accept any misspelled key

        def __getattr__(self, name: str) -> SimpleNamespace:
            """Makes a kind's keys read like plain ones: `config.model.dcn.rank`."""
            if not name.startswith("_") and "users_kinds" in vars(self):  # which it lacks while it is being unpickled
                users_kinds = {(kind.role, kind.name): kind for kind in self.users_kinds}
                for role in self.roles:
                    if name in registry.list_names(role, users_kinds):
                        return SimpleNamespace(**self.settings_of(self.find_kind(role, name)))
            raise AttributeError(f"{type(self).__name__} has no key or kind {name!r}.")


def walk_keys(section: Any, prefix: str = "") -> Iterator[tuple[str, Section, dataclasses.Field]]:
    """Yields each plain key under `section`, with the section and the field that hold its value."""
    for setting in dataclasses.fields(section):
        value = getattr(section, setting.name)
        if isinstance(value, Section):
            yield from walk_keys(value, f"{prefix}{setting.name}.")
        elif setting.metadata != NO_KEY:
            yield prefix + setting.name, section, setting


def list_values(config: "Config") -> dict[str, Any]:
    """Returns the values by dotted key, but for the kinds' defaults, which only their classes know."""
    values: dict[str, Any] = {}
    for key, section, setting in walk_keys(config):
        value = getattr(section, setting.name)
        if isinstance(value, dict):
            values |= {f"{key}.{name}": entry for name, entry in value.items()}
        else:
            values[key] = value
    for prefix, section in config.sections_with_kinds.items():
        values |= {f"{prefix}.{key}": value for key, value in section.kind_settings.items()}
    return values


def as_plain_dict(section: Any) -> dict[str, Any]:
    """Returns the plain keys under `section` and their values, nested."""
    content = {}
    for setting in dataclasses.fields(section):
        value = getattr(section, setting.name)
        if isinstance(value, Section):
            content[setting.name] = as_plain_dict(value)
        elif setting.metadata != NO_KEY:
            content[setting.name] = dict(value) if isinstance(value, dict) else value
    return content


def as_dict(config: "Config") -> dict[str, Any]:
    """Returns every key and its value, nested, with those of the chosen kinds. It resolves to an equal config."""
    content = as_plain_dict(config)
    for prefix, section in config.sections_with_kinds.items():
        for kind in section.list_kinds():
            settings = section.settings_of(kind)
            if settings:
                content[prefix].setdefault(kind.name, {}).update(settings)
    return content


_Section = TypeVar("_Section", bound=Section)


def replace_values(section: _Section, values: Mapping[str, Any], prefix: str = "") -> _Section:
    """Returns `section` with those `values` that belong to plain keys. They have been checked."""
    changes: dict[str, Any] = {}
    for setting in dataclasses.fields(section):
        key = prefix + setting.name
        current = getattr(section, setting.name)
        if isinstance(current, Section):
            changes[setting.name] = replace_values(current, values, f"{key}.")
        elif setting.metadata == NO_KEY:
            continue
        elif isinstance(current, dict):
            entries = {name.removeprefix(f"{key}."): values[name] for name in values if name.startswith(f"{key}.")}
            changes[setting.name] = current | entries
        elif key in values:
            changes[setting.name] = values[key]
    return dataclasses.replace(section, **changes)
