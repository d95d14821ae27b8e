"""The one registry of experts, encoders and attention. It holds classes, and does without JAX itself."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import xxhash

Role = Literal["expert", "encoder", "attention", "mixture", "loss", "optimizer"]
TRAINING_ROLES = ("loss", "optimizer")
_Class = TypeVar("_Class", bound=type)


@dataclass(frozen=True)
class Kind:
    """A registered class. Two kinds are equal if they have the same name, code and settings."""

    role: Role
    name: str
    code: str  # a checksum of what defines the class; empty for a built-in one
    settings: tuple[tuple[str, Any], ...] = ()  # the values of its own config keys
    cls: Any = field(default=None, compare=False)
    fields: dict[str, tuple[Any, dataclasses.Field]] = field(default_factory=dict, compare=False)  # with their types
    program: Any = field(default=None, compare=False)  # of imports.py, if it came from `imports`

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets no class, and must load the code itself."""
        return Kind, (self.role, self.name, self.code, self.settings)


Kinds = dict[tuple[Role, str], Kind]
_scopes: list[Kinds] = [{}]
user_files: set[str] = set()
"""The files that have defined a user's kinds, so that an error can point into them."""


def registered() -> Kinds:
    """The kinds of all the modules that have been imported in the usual way."""
    return _scopes[0]


@contextlib.contextmanager
def collected() -> Iterator[Kinds]:
    """Keeps the kinds that the block registers apart, so that two versions of one file can be open at once."""
    kinds: Kinds = {}
    _scopes.append(kinds)
    try:
        yield kinds
    finally:
        _scopes.pop()


def _register(role: Role, name: str) -> Callable[[_Class], _Class]:
    def decorate(cls: _Class) -> _Class:
        if getattr(cls, "role", None) != role:
            raise TypeError(f"{cls.__name__} must be a subclass of {role.title()}, to be registered as one.")
        is_built_in = cls.__module__.startswith(f"{__package__}.")
        _scopes[0 if is_built_in else -1][role, name] = kind_of(cls, name, "" if is_built_in else _checksum(cls))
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


def kind_of(cls: Any, name: str, code: str) -> Kind:
    """The class as a kind, with the fields that are its own: neither Flax's, nor those that `model` has keys for."""
    names = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    fields = {}
    for own in dataclasses.fields(cls):
        if own.name not in ("parent", "name", "config", *cls.shared_keys):
            holder = type("Holder", (), {"__annotations__": {own.name: own.type}})
            with contextlib.suppress(NameError):  # a type that is imported only for checking
                fields[own.name] = typing.get_type_hints(holder, names)[own.name], own
    return Kind(cls.role, name, code, (), cls, fields)


def _checksum(cls: type) -> str:
    """Returns a hash of the class's file; in a script or a config file, which changes freely, of the class alone."""
    try:
        user_files.add(file := inspect.getfile(cls))
        is_script = cls.__module__ in ("__main__", "__mp_main__", "<run_path>")
        return xxhash.xxh3_64_hexdigest(inspect.getsource(cls).encode() if is_script else Path(file).read_bytes())
    except (OSError, TypeError):  # typed at a prompt, or in a notebook
        return "unknown"
