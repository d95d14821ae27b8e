"""YAML without surprises: every scalar is text, no key is repeated, and its size is bounded."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from hetero_mmoe import limits
from hetero_mmoe.errors import InputError


class _Loader(yaml.BaseLoader):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth, self._values, self._sizes = 0, 0, dict[int, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Enforces the limits. An alias counts as all that it stands for: a few can make billions of values."""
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
    """Returns Python's values as `load` would give them: as dicts, lists and text."""
    if isinstance(content, Mapping):
        return {str(key): as_loaded(value) for key, value in content.items()}
    if isinstance(content, Iterable) and not isinstance(content, str | bytes):
        return [as_loaded(item) for item in content]
    return "" if content is None else str(content)
