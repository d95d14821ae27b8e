"""Finds the features that were computed from a log's own labels, by trying the keys that it may have been grouped by.

They were computed from the whole log, so all splits are read.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns, RowNumbers
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.labels import defined, read_labels
from hetero_mmoe.data.plain_columns import as_category, plain_columns
from hetero_mmoe.data.prepare.join import combined, stored_keys
from hetero_mmoe.data.prepare.row_clusters import Together
from hetero_mmoe.data.store import Log
from hetero_mmoe.errors import InputError
from hetero_mmoe.leaks.columns import Column, Leak, Values
from hetero_mmoe.leaks.rates import count_once, find_label_statistics
from hetero_mmoe.leaks.steps import find_running_statistics
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.reader import Reader

_SAMPLE_ROWS = 1 << 18
_SAMPLE_CELLS = 1 << 24
_MOST_PAIRS = 6
_MOST_OTHER_COLUMNS = 32
_LEAST_CORRELATION = 0.1  # with a label, for a number to be worth reading the file again


def find_computed_features(
    log: Log, sides: Sequence[Columns], item: str | None, together: Together
) -> Iterator[tuple[str, Leak]]:
    description = log.description
    size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(description.features))
    step = len(log) // size + 1
    names = [name for name, kind in description.features.items() if kind != "ids"]
    names = [name for name in names if name not in (item, description.user)]
    features = {}  # by the name of each of their columns

    def read(rows: RowNumbers) -> tuple[dict[str, Column], list[tuple[str, Values]]]:
        columns = {}
        for name in names:
            for i, column in enumerate(plain_columns(log, name, rows)):
                column_name = f"{name}[{i}]" if i else name
                features[column_name] = name
                columns[column_name] = column
        labels = _list_labels(description, log.outcomes(rows))
        if together.cluster:  # a rate may have been computed before rows were copied, or among people
            clusters = log.impressions["user" if together.users else together.column][rows]
            labels += [(name, count_once(values, clusters)) for name, values in labels]
        return columns, labels

    # Any feature may be the key. That is tried on some rows of all keys.
    columns, labels = read(np.arange(0, len(log), step))
    found = find_label_statistics(columns, labels)
    telling = [name for name in names if description.features[name] == "number" and _is_telling(columns[name], labels)]
    found |= _try_other_columns(description, telling, size)

    # The likeliest keys get all the rows of some of their values, in the order of time.
    all_keys = _list_keys(log, sides, item)
    for key_name, keys in all_keys.items():
        rows = np.flatnonzero((keys % step == 0) & (keys != ids.MISSING))[: 4 * size]
        rows = rows[np.lexsort((log.impressions["time"][rows], keys[rows]))]
        columns, labels = read(rows)
        tried = {key_name: keys[rows]}
        if telling:
            others = [name for name, kind in description.features.items() if kind == "id" and name != key_name]
            for name in others[:_MOST_PAIRS]:
                pair = combined([keys[rows], log.impressions[description.slot(name)][rows]])
                tried[f"{key_name} and {name}"] = pair
        found |= find_label_statistics(columns, labels, {name: as_category(key) for name, key in tried.items()})
        found |= find_running_statistics(columns, labels, key_name, keys[rows])
    yield from ((features[name], leak) for name, leak in found.items())


def _list_labels(description: Description, outcomes: np.ndarray) -> list[tuple[str, Values]]:
    """Returns each task's labels. An order's rate may be that among all rows, or among clicks, so it is there twice."""
    is_defined = defined(description.tasks, outcomes > 0)
    labels = []
    for i, task in enumerate(description.tasks):
        labels.append((task.name, outcomes[:, i].astype(float)))
        if task.given:
            labels.append((task.name, np.where(is_defined[:, i], outcomes[:, i], np.nan)))
    return labels


def _is_telling(column: Column, labels: list[tuple[str, Values]]) -> bool:
    for _, outcomes in labels:
        rows = (np.abs(column.values) < 1e100) & ~np.isnan(outcomes)
        pair = np.stack([column.values[rows], outcomes[rows]])
        if rows.any() and np.ptp(pair, axis=1).all() and abs(np.corrcoef(pair)[0, 1]) >= _LEAST_CORRELATION:
            return True
    return False


def _try_other_columns(description: Description, numbers: list[str], size: int) -> dict[str, Leak]:
    """Tries as keys the columns of the impressions that the description does not name, on the table's first rows."""
    if not numbers:
        return {}
    reader = Reader(description.impressions)
    numbers = reader.present(numbers)
    named = set(map(folded, description.impressions.expected))
    others = [name for name in reader.columns if name and folded(name) not in named][:_MOST_OTHER_COLUMNS]
    if not (numbers and others):
        return {}
    label_columns = [label.column for label in description.labels]
    chunks = []
    for chunk in reader.read(list(dict.fromkeys([*numbers, *label_columns])), others, numbers):
        chunks.append(chunk)
        if sum(map(len, chunks)) >= size:
            break
    keys = {}
    for name in others:
        with contextlib.suppress(InputError):  # nothing else reads that column, so it may hold anything
            keys[name] = as_category(np.concatenate([ids.fingerprint(chunk.ids(name)) for chunk in chunks]))
    columns = {name: Column(np.concatenate([chunk.numbers(name) for chunk in chunks]), False) for name in numbers}
    outcomes = np.concatenate([read_labels(description, chunk) for chunk in chunks])
    return find_label_statistics(columns, _list_labels(description, outcomes), keys)


def _list_keys(log: Log, sides: Sequence[Columns], item: str | None) -> dict[str, UInt64[np.ndarray, " rows"]]:
    """Returns the rows' items, their users, and their keys of each undated side table."""
    description = log.description
    keys = {}
    if item:
        keys[item] = log.impressions[description.slot(item)]
    if description.user:
        keys[description.user] = log.impressions["user"]
    for number, table in enumerate(description.tables):
        joined = None if table.time else stored_keys(description, sides, number, log.impressions)
        if joined is not None:
            keys[" and ".join(table.key)] = joined
    return keys
