"""YAML without surprises: every scalar is text until it is asked for, and no key goes unnoticed."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from hetero_mmoe import limits
from hetero_mmoe.errors import InputError, suggest

MICROSECONDS = {"ms": 10**3, "s": 10**6, "m": 60 * 10**6, "h": 3600 * 10**6, "d": 86400 * 10**6}


class _Loader(yaml.BaseLoader):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth, self._values, self._sizes = 0, 0, dict[int, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as all that it stands for: a few lines of them can make billions of values."""
        line, before = self.peek_event().start_mark.line + 1, self._values
        self._depth += 1
        if self._depth > limits.YAML_DEPTH:
            raise yaml.YAMLError(f"line {line} is nested more than {limits.YAML_DEPTH} deep, which is the limit")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        self._values = before + self._sizes.setdefault(id(node), self._values - before + 1)
        if self._values > limits.YAML_VALUES:
            raise yaml.YAMLError(f"by line {line} it has more than {limits.YAML_VALUES:,} values, which is the limit")
        if isinstance(node, yaml.ScalarNode) and re.search("[\0\ud800-\udfff]", node.value):
            raise yaml.YAMLError(f"line {line} has an escape that is no character of text")
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if len(content := file.read(limits.YAML_BYTES + 1)) > limits.YAML_BYTES:
                raise yaml.YAMLError(f"it has over {limits.YAML_BYTES >> 20} MB, which is the limit")
        return yaml.load(content, _Loader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        problem = re.sub(r"\s+", " ", re.sub(r'in "<byte string>", |:\n.*\n *\^', "", str(error)))
        raise InputError(f"{path} cannot be read as YAML: {problem}.") from None


def as_loaded(content: Any) -> Any:
    """Python's dicts, lists and scalars, as `load` would give them."""
    if isinstance(content, Mapping):
        return {str(key): as_loaded(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [as_loaded(item) for item in content]
    return "" if content is None else str(content)


class Section:
    """A mapping in a YAML file, with typed getters whose errors name the file and the key."""

    def __init__(self, content: Any, origin: str, path: str = "", keys: Collection[str] | None = None) -> None:
        self._origin, self._path = origin, path
        if not isinstance(content, dict):
            raise InputError(f"{origin}: {path.rstrip('.') or 'the file'} must be a mapping of `key: value`.")
        for key in content:
            if keys is not None and key not in keys:
                raise self.refuse(key, f"is not a known key. {suggest(key, keys)}")
        self.keys: list[str] = list(content)
        self._content = {key: value for key, value in content.items() if value not in ("", "~", "null")}

    def __contains__(self, key: str) -> bool:
        return key in self._content

    def refuse(self, key: str, problem: str) -> InputError:
        return InputError(f"{self._origin}: `{self._path}{key}` {problem}")

    def _get(self, key: str) -> Any:
        if key not in self:
            raise self.refuse(key, "is required.")
        return self._content[key]

    def is_section(self, key: str) -> bool:
        return isinstance(self._content.get(key), dict)

    def section(self, key: str, keys: Collection[str] | None = None) -> "Section":
        return Section(self._content.get(key, {}), self._origin, f"{self._path}{key}.", keys)

    def table(self, key: str, keys: Collection[str]) -> "Section":
        """A mapping with a `path`, for which the path alone may stand."""
        content = self._content[key] if self.is_section(key) else {"path": self.text(key)}
        return Section(content, self._origin, f"{self._path}{key}.", keys)

    def sections(self, key: str, keys: Collection[str]) -> list["Section"]:
        items = self._content.get(key, [])
        items = items if isinstance(items, list) else [items]
        return [Section(item, self._origin, f"{self._path}{key}[{i}].", keys) for i, item in enumerate(items)]

    def text(self, key: str) -> str:
        if not isinstance(value := self._get(key), str):
            raise self.refuse(key, "must be a single value.")
        return value

    def optional(self, key: str) -> str | None:
        return self.text(key) if key in self else None

    def texts(self, key: str) -> tuple[str, ...]:
        value = self._content.get(key, [])
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items) or len(set(items)) < len(items):
            raise self.refuse(key, "must be a list of distinct values, such as [a, b].")
        return tuple(items)

    def choice(self, key: str, options: Sequence[str]) -> str:
        if (value := self.text(key)) not in options:
            raise self.refuse(key, f"cannot be {value!r}. {suggest(value, options)}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = (self.optional(key) or str(default)).lower()
        if value not in ("true", "false", "yes", "no"):
            raise self.refuse(key, "must be true or false.")
        return value in ("true", "yes")

    def number(self, key: str) -> float:
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", value := self.text(key)):
            raise self.refuse(key, "must be a number.")
        return float(value)

    def duration(self, key: str) -> int:
        """In microseconds. Zero where the key is absent."""
        value = self.optional(key) or "0"
        if found := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(ms|s|m|h|d)", value.replace("min", "m")):
            return round(float(found[1]) * MICROSECONDS[found[2]])
        if value != "0":
            raise self.refuse(key, f"cannot be {value!r}. Write a duration such as 500ms, 30s, 15m, 1h or 7d.")
        return 0
