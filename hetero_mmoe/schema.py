"""Checks what users write, with pydantic: descriptions, pipelines, experiments, and the keys of a config."""

import contextlib
import functools
import math
import re
import types
import typing
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator

from hetero_mmoe.errors import InputError, suggest

_PROBLEMS = {  # by how pydantic's name for the error starts
    "missing": "is required.",
    "string": "must be a single value.",
    "bool": "must be true or false.",
    "int": "must be a whole number.",
    "float": "must be a number.",
    "finite": "must be a number.",
    "tuple": "must be a list.",
    "dict": "must be a mapping of `key: value`.",
    "model": "must be a mapping of `key: value`.",
    "greater_than_equal": "must be at least {ge:,}.",
    "greater_than": "must be above {gt:,}.",
    "less_than_equal": "must be at most {le:,}.",
    "less_than": "must be below {lt:,}.",
    "too_long": "takes up to {max_length} items.",
}


class BadKey(ValueError):
    """For a validator to raise. `key` is below the mapping that it checks, and `problem` goes on from its name."""

    def __init__(self, key: str, problem: str) -> None:
        self.key = key
        self.problem = problem


class Schema(pydantic.BaseModel):
    """A mapping whose keys are the fields. One with no value, as in `key:` or `key: null`, counts as left out."""

    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, content: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(content, dict):
            return {} if is_blank(content) else content
        unknown = [key for key in content if key not in cls.model_fields]
        if unknown:
            raise BadKey(unknown[0], f"is not a known key. {suggest(unknown[0], cls.model_fields)}")
        wanted = {key: value for key, value in content.items() if not info.context or key in info.context}
        return {key: value for key, value in wanted.items() if not is_blank(value, key)}

    @classmethod
    def checked(cls, content: Any, origin: str, only: Collection[str] = ()) -> Self:
        """Returns `content` as this class, or raises an error that names `origin` and the first key that is wrong.

        With `only`, all keys must be known, but the values of the others are passed over.
        """
        try:
            return cls.model_validate(content, context=only)
        except pydantic.ValidationError as errors:
            error = errors.errors()[0]
        path = [step for step in error["loc"] if step != "[key]"]
        context = error.get("ctx", {})
        cause = context.get("error")
        if isinstance(cause, BadKey):
            path.append(cause.key)
            problem = cause.problem
        elif error["type"] == "literal_error":
            options = re.findall("'(.*?)'", context["expected"])
            problem = f"cannot be {error['input']!r}. {suggest(error['input'], options)}"
        else:
            problem = _describe_problem(error)
        key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
        raise InputError(f"{origin}: {f'`{key}`' if key else 'the file'} {problem}")


def _describe_problem(error: Any) -> str:
    """Returns one of pydantic's errors as the end of a sentence about the key."""
    context = error.get("ctx", {})
    if "error" in context:  # a validator of ours has put it in words
        return str(context["error"])
    for start, text in _PROBLEMS.items():
        if error["type"].startswith(start):
            return text.format(**context)
    return f"is wrong: {error['msg']}."


def is_blank(value: Any, key: str = "") -> bool:
    """Returns whether a value is one of YAML's spellings of nothing. As a separator, `~` is itself."""
    if not isinstance(value, str):
        return value is None
    return value in ("", "null") or (value == "~" and not key.endswith("separator"))


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(items: list[Any]) -> list[Any]:
    if not all(isinstance(item, str) for item in items) or len(set(items)) < len(items):
        raise ValueError("must be a list of distinct values, such as [a, b].")
    return items


OneOrMore = BeforeValidator(_as_list)
"""Lets one item stand for a list of it."""
Distinct = BeforeValidator(lambda value: _distinct(_as_list(value)))
Texts = Annotated[tuple[str, ...], Distinct]
NotEmpty = pydantic.Field(min_length=1)


@dataclass(frozen=True)
class Range:
    """The least and the greatest value of a config key, as in `layers: Annotated[int, Range(1)] = 2`."""

    low: float
    high: float = math.inf

    def __get_pydantic_core_schema__(self, source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        return pydantic.AfterValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def _check(self, number: float | None) -> float | None:
        if number is not None and not self.low <= number <= self.high:
            upper_limit = f" and at most {self.high}" if self.high < math.inf else ""
            raise ValueError(f"must be at least {self.low}{upper_limit}.")
        return number


def is_flag_type(annotation: Any) -> bool:
    """Returns whether a flag can spell the values of a type, which makes a field of that type a config key."""
    base, is_optional = _split_type(annotation)
    if is_optional:
        return base in (bool, int, float)
    if typing.get_origin(base) is tuple:
        arguments = typing.get_args(base)
        return arguments[1:] == (...,) and is_flag_type(arguments[0])
    return base in (bool, int, float, str) or typing.get_origin(base) is Literal


def check_setting(key: str, value: Any, annotation: Any) -> Any:
    """Returns the value of a config key in its type. It may be given as the text of a flag."""
    base, is_optional = _split_type(annotation)
    if is_optional and str(value).lower() in ("auto", "none"):
        return None
    if typing.get_origin(base) is tuple:
        item_type = typing.get_args(base)[0]
        parsed: Any = tuple(check_setting(key, item, item_type) for item in _split_items(value))
    elif typing.get_origin(base) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(base)}
        if str(value) not in choices:
            raise InputError(f"Config key {key} cannot be {value!r}. {suggest(value, choices)}")
        parsed = choices[str(value)]
    else:
        parsed = _parse_text(str(value), base)
    try:
        return _build_validator(annotation).validate_python(parsed, strict=True)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    if error["type"] == "too_short" and not parsed:
        raise InputError(f"Config key {key} needs at least one item.")
    if error["type"] == "bool_type" and is_optional:
        problem = "must be true, false or auto."
    elif error["type"] == "int_type" and isinstance(parsed, str):
        problem = "must be a number."
    elif error["type"] == "finite_number":
        problem = "must be a finite number."
    else:
        problem = _describe_problem(error)
    raise InputError(f"Config key {key} cannot be {value!r}. It {problem}")


@functools.cache
def _build_validator(annotation: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(annotation, config=pydantic.ConfigDict(allow_inf_nan=False))


def _split_type(annotation: Any) -> tuple[Any, bool]:
    """Returns a type without its constraints and without `| None`, and whether it had the latter."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return _split_type(arguments[0])
    if origin in (typing.Union, types.UnionType) and len(arguments) == 2 and types.NoneType in arguments:
        other = arguments[1] if arguments[0] is types.NoneType else arguments[0]
        return _split_type(other)[0], True
    return annotation, False


def _split_items(value: Any) -> list[Any]:
    """Returns the items of a list, of text such as `mlp,cin` or `(8, 8)`, or of a single value."""
    if isinstance(value, str):
        return [part.strip(" '\"") for part in value.strip("()[] ").split(",") if part.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_text(text: str, wanted: type) -> Any:
    """Returns the truth value or the number that `text` spells. Other text is left for pydantic to refuse."""
    if wanted is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    if wanted in (int, float):
        with contextlib.suppress(ValueError):
            number = float(text)
            return int(number) if wanted is int and number.is_integer() else number
    return text
