"""The base of what users write as mappings: descriptions, pipelines and experiments. pydantic checks them."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Self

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
    "greater": "must be at least {ge:,}.",
    "less": "must be at most {le:,}.",
    "too_long": "takes up to {max_length} items.",
}


class BadKey(ValueError):
    """For a validator to raise. `key` is below the mapping that it checks, and `problem` goes on from its name."""

    def __init__(self, key: str, problem: str) -> None:
        self.key, self.problem = key, problem


class Schema(pydantic.BaseModel):
    """A mapping whose keys are the fields. One with no value, as in `key:` or `key: null`, counts as left out."""

    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, content: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(content, dict):
            return {} if is_blank(content) else content
        if unknown := [key for key in content if key not in cls.model_fields]:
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
        path, context = [step for step in error["loc"] if step != "[key]"], error.get("ctx", {})
        if isinstance(cause := context.get("error"), BadKey):
            path, problem = [*path, cause.key], cause.problem
        elif error["type"] == "literal_error":
            options = re.findall("'(.*?)'", context["expected"])
            problem = f"cannot be {error['input']!r}. {suggest(error['input'], options)}"
        else:
            known = (text.format(**context) for start, text in _PROBLEMS.items() if error["type"].startswith(start))
            problem = str(cause or next(known, f"is wrong: {error['msg']}."))
        key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
        raise InputError(f"{origin}: {f'`{key}`' if key else 'the file'} {problem}")


def is_blank(value: Any, key: str = "") -> bool:
    """Returns whether a value is one of YAML's spellings of nothing. As a separator, `~` is itself."""
    return value is None or (isinstance(value, str) and value in ("", "null", "~" * (not key.endswith("separator"))))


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
