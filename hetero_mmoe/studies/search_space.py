"""What tuning may try for a key: a list of values, or a range of numbers."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import FiniteFloat

from hetero_mmoe.errors import InputError
from hetero_mmoe.schema import Schema

Space = dict[str, Any]
"""By key: a list, or a dict of `low`, `high` and `log`. A range whose ends are integers holds only integers."""

_FIXED = ("seed", "imports", "simulator.", "selection.", "train.task_weights.")  # they change what the loss means


class _Range(Schema):
    low: int | FiniteFloat
    high: int | FiniteFloat
    log: bool = False


def checked_space(written: Mapping[str, Any], usual: Mapping[str, Any]) -> Space:
    """`usual` has the base's value of each config key, which tells whether `low: 0, high: 1` means integers."""
    space = Space()
    for key, values in written.items():
        if key.startswith(_FIXED):
            raise InputError(f"`search` cannot tune {key}. Give it one value, or compare several with `variants`.")
        if isinstance(values, list | tuple | range) and len(values) > 1:
            space[key] = _as_saved(key, values)
            continue
        if not (isinstance(values, Mapping) and {"low", "high"} & set(values)):
            raise InputError(
                f"`search[{key!r}]` must list several values, or be a range such as "
                "{'low': 0.001, 'high': 0.01, 'log': True}. Write its key whole, as in 'train.learning_rate'."
            )
        ends = _Range.checked(dict(values), f"`search[{key!r}]`")
        if ends.low >= ends.high or (ends.log and ends.low <= 0):
            raise InputError(f"`search[{key!r}]` needs `low` below `high`, and with `log` above 0.")
        like = usual.get(key, 0 if ends.high > 1 else 0.0)  # another learner's range up to 1 is a share
        is_whole = all(isinstance(number, int) for number in (ends.low, ends.high, like))
        number = int if is_whole else float
        space[key] = {"low": number(ends.low), "high": number(ends.high), "log": ends.log}
    return space


def _as_saved(key: str, values: Iterable[Any]) -> list[Any]:
    try:
        return json.loads(json.dumps(list(values), allow_nan=False, default=lambda number: number.item()))
    except (AttributeError, ValueError):
        raise InputError(f"`search[{key!r}]` must hold only text, finite numbers and lists of them.") from None


def extremes(values: Any) -> list[Any]:
    """Returns the values to check a key with: all of a list, or the ends of a range."""
    return values if isinstance(values, list) else [values["low"], values["high"]]
