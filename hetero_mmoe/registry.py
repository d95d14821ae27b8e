"""The one registry of kinds: experts, encoders, attentions, mixtures, losses and optimizers.

A kind is declared by its class alone, whether it is ours or a user's. The decorator gives it a name, and its fields are
its config keys. The class may also have:

    shared_keys         the fields that take the value of the section's key of that name, such as `heads`
    supplied            the fields that the caller fills in, which are no keys
    check_config        a class method that raises InputError for a section that it cannot work with
    find_idle_keys      a class method that returns the section's keys which it does not read, each with the reason

This module does without JAX. It imports the file of a built-in kind only when that class is asked for.
"""

import contextlib
import dataclasses
import functools
import importlib
import re
import sys
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from hetero_mmoe import class_checksums
from hetero_mmoe.schema import is_flag_type

Role = Literal["expert", "encoder", "attention", "mixture", "loss", "optimizer"]

_FOLDERS_WITH_KINDS = ("model", "training", "baselines")
_DECORATOR = re.compile(r'^@(?:\w+\.)?register_(\w+)\("([^"]+)"\)', re.MULTILINE)
_Class = TypeVar("_Class", bound=type)


class Key(NamedTuple):
    """A field of a kind that a flag can set."""

    annotation: Any
    default: Any  # dataclasses.MISSING if there is none, or if a factory makes it
    is_required: bool

    @property
    def has_default(self) -> bool:
        return self.default is not dataclasses.MISSING


@dataclass(frozen=True)
class Kind:
    """A registered class. Two kinds are equal if they have the same role, name and code.

    Attributes:
        code: A checksum of the class and of what it uses. It is empty for a built-in kind.
        cls: None in another process, and for a saved loss or optimizer that nothing has registered.
        program: The `imports.Program` that it came from, if it came from config key `imports`.
        keys: The fields of the class that are config keys.
        file_checksum: What runs stored as `code` before format 4.
    """

    role: Role
    name: str
    code: str
    cls: Any = field(default=None, compare=False)
    program: Any = field(default=None, compare=False, repr=False)
    keys: dict[str, Key] = field(default_factory=dict, compare=False, repr=False)
    file_checksum: str = field(default="", compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets no class, and must load the code itself."""
        return Kind, (self.role, self.name, self.code)

    def __deepcopy__(self, memo: dict) -> "Kind":
        return self

    @property
    def is_built_in(self) -> bool:
        return not self.code

    def has_field(self, name: str) -> bool:
        return self.cls is None or name in self.cls.__dataclass_fields__


def kind_of(cls: Any, name: str, code: str) -> Kind:
    """Returns a class as a kind. Its keys are the fields that a flag can spell, and that nothing else fills in."""
    filled_in = {"parent", "name", "config", *cls.shared_keys, *getattr(cls, "supplied", ())}
    keys = {}
    for setting in dataclasses.fields(cls):
        annotation = None if setting.name in filled_in else _evaluate_type(cls, setting)
        if is_flag_type(annotation):
            is_required = setting.default is setting.default_factory is dataclasses.MISSING
            keys[setting.name] = Key(annotation, setting.default, is_required)
    return Kind(cls.role, name, code, cls, keys=keys)


def _evaluate_type(cls: type, setting: dataclasses.Field) -> Any:
    """Returns a field's type, which may be written as text. None if it is imported only for type checkers."""
    holder = type("Holder", (), {"__annotations__": {setting.name: setting.type}})
    for owner in cls.__mro__:  # an inherited field's type has the names of its base class's module
        names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        with contextlib.suppress(NameError):
            return typing.get_type_hints(holder, names, include_extras=True)[setting.name]
    return None


Kinds = dict[tuple[Role, str], Kind]

_built_in: Kinds = {}
_scopes: list[Kinds] = [{}]  # of users' kinds: see `collected`
user_files: set[str] = set()
"""The files that have defined a user's kinds, so that an error can point into them."""


def _register(role: Role, name: str) -> Callable[[_Class], _Class]:
    def decorate(cls: _Class) -> _Class:
        if getattr(cls, "role", None) != role:
            raise TypeError(f"{cls.__name__} must be a subclass of {role.title()}, to be registered as one.")
        if _find_built_in_modules().get((role, name)) == cls.__module__:
            _built_in[role, name] = kind_of(cls, name, "")
            return cls
        file = class_checksums.find_file(cls)
        if file:
            user_files.add(str(file))
        kind = kind_of(cls, name, class_checksums.checksum(cls))
        _scopes[-1][role, name] = dataclasses.replace(kind, file_checksum=class_checksums.checksum_as_before(cls))
        return cls

    return decorate


register_expert = functools.partial(_register, "expert")
"""A class decorator that makes a name a valid item of `model.experts`."""
register_encoder = functools.partial(_register, "encoder")
"""A class decorator that makes a name a valid `model.encoder`."""
register_attention = functools.partial(_register, "attention")
"""A class decorator that makes a name a valid `model.attention`."""
register_mixture = functools.partial(_register, "mixture")
"""A class decorator that makes a name a valid `model.mixture`."""
register_loss = functools.partial(_register, "loss")
"""A class decorator that makes a name a valid `train.loss`."""
register_optimizer = functools.partial(_register, "optimizer")
"""A class decorator that makes a name a valid `train.optimizer`."""


@functools.cache
def _find_built_in_modules() -> dict[tuple[Role, str], str]:
    """Returns the module of each built-in kind. It searches the source for the decorators, and imports nothing."""
    package = Path(__file__).parent
    modules = {}
    for folder in _FOLDERS_WITH_KINDS:
        for file in sorted((package / folder).rglob("*.py")):
            module = ".".join(file.relative_to(package.parent).with_suffix("").parts)
            for role, name in _DECORATOR.findall(file.read_text(encoding="utf-8")):
                modules[role, name] = module
    return modules


def list_names(role: Role, users_kinds: Kinds) -> list[str]:
    """Returns the names of the kinds of one role: the built-in ones, and then those among `users_kinds`."""
    names = [name for kind_role, name in [*_find_built_in_modules(), *users_kinds] if kind_role == role]
    return list(dict.fromkeys(names))


def load_built_in(role: Role, name: str) -> Kind:
    importlib.import_module(_find_built_in_modules()[role, name])
    return _built_in[role, name]


def list_users_kinds() -> Kinds:
    """Returns the kinds that scripts, config files and ordinary imports have registered."""
    return {key: kind for key, kind in _scopes[0].items() if not kind.is_built_in}


def registered() -> Kinds:
    """Returns all the built-in kinds, with their classes, and those of `list_users_kinds`."""
    return {(role, name): load_built_in(role, name) for role, name in _find_built_in_modules()} | list_users_kinds()


@contextlib.contextmanager
def collected() -> Iterator[Kinds]:
    """Keeps the kinds that the block registers apart, so that two versions of one file can be open at once."""
    kinds: Kinds = {}
    _scopes.append(kinds)
    try:
        yield kinds
    finally:
        _scopes.pop()
