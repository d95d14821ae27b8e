"""Recognises, in another log, the rows that a model or one before it was trained on. Those must not judge it.

With `time`, a row is known by its user, its time and its item. Without, only its cells can tell.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int64, UInt32, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns, Pool
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.event_keys import Keys, mixed, repeated
from hetero_mmoe.data.store import Store
from hetero_mmoe.warm_start.altered_copies import GROUPS, Grouped, deal_into_groups, find_altered_copies

_ROWS_AT_A_TIME = 1 << 18
_VALUES_OF_A_LIST = 4  # that go into a row's key
_DISTINCT_BY_IDS = 0.99
_DISTINCT_BY_CELLS = 0.9  # the share of distinct keys at which they tell rows apart
_FEWEST_UNSEEN = 0.1  # the share of a log's rows that is enough to judge by
_THE_USER = np.uint64(ids.MISSING)  # stands among the fingerprints of the features' names
Flags = Bool[np.ndarray, "rows tasks"]


class Recognised(NamedTuple):
    is_learned: Flags
    may_be_learned: Flags  # also the rows that only look like learned ones: fit to train on, but not to judge by


class _Labelled(NamedTuple):
    keys: Keys
    outcomes: Float32[np.ndarray, " rows"]


class Learned:
    """What the model of `store` has learned, in the terms of a new log's `description` and `sides`.

    `features` are those that the model reads. It `has_learned` from the store's training rows, unless a warm start
    kept its starting model.
    """

    def __init__(
        self,
        store: Store,
        has_learned: bool,
        features: Sequence[str],
        description: Description,
        sides: Sequence[Columns],
    ) -> None:
        self._store = store
        self._description = description
        self._saved = ArrayFolder(store.path, store.manifest["arrays"])
        item = store.manifest["item"]
        self._item = item if description.features.get(item) == "id" else None
        self._has_times = bool(store.description.time and description.time)
        self._trained = np.arange(store.rows("train").stop if has_learned else 0)
        self._by_time = self._gather_by_time()
        self._saved_features = self._saved.read("learned_features").get("names")
        had_users = self._saved_features is None or _THE_USER in self._saved_features
        self._has_users = bool(had_users and store.description.user and description.user)
        self._features = self._choose_features(features, sides)
        self._groups = self._group_features()
        self._by_cells = self._gather_by_cells()

    def time_keys(self, description: Description, rows: Columns) -> Keys:
        item = [rows[description.slot(self._item)]] if self._item else []
        return mixed([rows["user"], rows["time"], *item])

    def has_time_keys(self, keys: Keys) -> Flags:
        return ids.positions(self._by_time["keys"], _by_task(keys, self._description)) >= 0

    def recognise(self, parts: Iterable[Columns], pools: Mapping[str, Pool]) -> Recognised:
        """Takes all the new log's rows, each with a number of its own as `row`. The flags are by those numbers."""
        description = self._description
        compares_cells = len(self._by_cells["keys"]) > 0
        gathered = []
        for part in parts:
            columns = {"row": part["row"], "by_time": self.has_time_keys(self.time_keys(description, part))}
            if compares_cells:
                columns["keys"] = self._with_user(_cell_keys(description, part, pools, self._features), part["user"])
                columns["groups"] = self._hash_groups(description, part, pools)
                columns["outcomes"] = _outcomes(description, part)
            gathered.append(columns)
        new = _concatenate(gathered)
        found = Recognised(*np.zeros((2, new["row"].max() + 1, len(description.tasks)), bool))
        for flags in found:
            flags[new["row"]] = new["by_time"]
        if not compares_cells:
            return found
        order = np.argsort(ids.scramble(new["row"]))  # which of several equal rows is taken must not follow the split
        old = self._by_cells
        old_keys = self._with_user(old["keys"], old["user"])
        for task, name in enumerate(_task_names(description)):
            learned = _Labelled(old_keys[old["task"] == name], old["outcome"][old["task"] == name])
            matches = _match(learned, _Labelled(new["keys"][order], new["outcomes"][order, task]))
            for flags, matched in zip(found, matches, strict=True):
                flags[new["row"][order], task] |= matched
            is_missed = (old["task"] == name) & ~np.isin(old_keys, new["keys"])
            is_unseen = ~np.isin(new["keys"], learned.keys)
            is_altered = find_altered_copies(
                Grouped(old["groups"][is_missed], old["outcome"][is_missed]),
                Grouped(new["groups"][is_unseen], new["outcomes"][is_unseen, task]),
            )
            for flags in found:
                flags[new["row"][is_unseen], task] |= is_altered
        return found

    def write(self, folder: ArrayFolder, forgotten: UInt64[np.ndarray, " users"]) -> None:
        """Stores it for the next warm start, without the `forgotten` users' rows."""
        for name, table in {"learned": self._by_time, "learned_rows": self._by_cells}.items():
            is_kept = ~np.isin(table["user"], forgotten)
            folder.append(name, {column: cells[is_kept] for column, cells in table.items()})
        if len(self._by_cells["keys"]):
            names = ids.of_texts(self._features)
            folder.append("learned_features", {"names": np.append(names, _THE_USER) if self._has_users else names})
            groups = np.array(list(self._groups.values()), np.uint8)
            folder.append("learned_groups", {"names": ids.of_texts(list(self._groups)), "groups": groups})

    def _gather_by_time(self) -> Columns:
        """Returns a key for each learned row and task, sorted. Earlier releases did not note whose the rows were."""
        store = self._store
        keys = np.zeros(1, np.uint64)  # so that there is one to search
        tables = [{"keys": keys, "user": np.zeros_like(keys)}]
        saved = self._saved.read("learned")
        if saved:
            tables.append({"user": np.zeros_like(saved["keys"])} | saved)
        for part in in_parts(store.impressions, self._trained) if store.description.time else ():
            keys = _by_task(self.time_keys(store.description, part), store.description)
            tables.append({"keys": keys[part["final"]], "user": part["user"][part["final"].nonzero()[0]]})
        table = _concatenate(tables)
        keys, first = np.unique(table["keys"], return_index=True)
        return {"keys": keys, "user": table["user"][first]}

    def _gather_by_cells(self) -> Columns:
        """Returns an entry for each row and task that was learned with no time to know it by."""
        store = self._store
        none = np.zeros(0, np.uint64)
        saved = self._saved.read("learned_rows")
        empty: Columns = {"keys": none, "user": none, "task": none, "outcome": np.zeros(0, np.float32)}
        tables = [saved or empty | {"groups": np.zeros((0, GROUPS), np.uint32)}]
        rows = self._trained
        if store.manifest.get("earlier_model") and not (saved and store.description.time is None):
            rows = np.arange(len(store))  # nothing says which of them the models before it were trained on
        for part in () if self._has_times else in_parts(store.impressions, rows):
            row, task = part["final"].nonzero()
            entries = {
                "keys": _cell_keys(store.description, part, store.pools, self._features)[row],
                "groups": self._hash_groups(store.description, part, store.pools)[row],
                "user": part["user"][row],
                "task": _task_names(store.description)[task],
                "outcome": _outcomes(store.description, part)[row, task],
            }
            tables.append(entries)
        return _concatenate(tables)

    def _choose_features(self, read: Sequence[str], sides: Sequence[Columns]) -> list[str]:
        """Returns the features that make a row's key. A chain of warm starts keeps its first choice.

        A newer side table may say otherwise, and numbers may be computed again. So both count only if they must.
        """
        store = self._store
        description = self._description
        before = store.description
        shared = sorted(name for name, kind in before.features.items() if description.features.get(name) == kind)
        if self._saved_features is not None:
            return [name for name in shared if ids.of_texts([name])[0] in self._saved_features]
        if self._has_times:
            return []
        shared = [name for name in shared if name in read] or shared
        logs = [(before, store.sides), (description, sides)]
        joined = {name for name in shared for log, tables in logs for table in tables if log.slot(name) in table}
        unjoined = [name for name in shared if name not in joined]
        for names in ([name for name in unjoined if before.kinds[name] == "id"], unjoined):
            keys = _cell_keys(before, store.impressions, store.pools, names)
            if _distinct_share(self._with_user(keys, store.impressions["user"])) >= _DISTINCT_BY_IDS:
                return names
        return unjoined or shared

    def _group_features(self) -> dict[str, int]:
        """Returns the group of each feature that both logs have. A chain of warm starts keeps its first choice."""
        features = self._store.description.features
        shared = {name: kind for name, kind in sorted(features.items()) if self._description.features.get(name) == kind}
        saved = self._saved.read("learned_groups")
        if not saved:
            return deal_into_groups(shared)
        groups = dict(zip(saved["names"].tolist(), saved["groups"].tolist(), strict=True))
        fingerprints = zip(shared, ids.of_texts(list(shared)).tolist(), strict=True)
        return {name: groups[fingerprint] for name, fingerprint in fingerprints if fingerprint in groups}

    def _hash_groups(
        self, description: Description, rows: Columns, pools: Mapping[str, Pool]
    ) -> UInt32[np.ndarray, "rows groups"]:
        hashes = [rows["user"]]
        for group in range(1, GROUPS):
            names = [name for name in self._groups if self._groups[name] == group]
            hashes.append(_cell_keys(description, rows, pools, names))
        return np.stack(hashes, axis=1).astype(np.uint32)

    def _with_user(self, keys: Keys, users: Keys) -> Keys:
        return mixed([keys, users]) if self._has_users else keys


def _match(learned: _Labelled, new: _Labelled) -> tuple[Bool[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """Returns which new rows were learned, and which may have been.

    Labels take part only where nothing else can tell: leaving out the rows that agree with the learned ones by
    chance would bias the rest.
    """
    is_seen = np.isin(new.keys, learned.keys)
    _, counts = np.unique(learned.outcomes, return_counts=True)
    differ_by_chance = is_seen.sum() * (1 - ((counts / counts.sum()) ** 2).sum())
    differ = (is_seen & ~np.isin(mixed(new), mixed(learned))).sum()
    are_copies = differ <= differ_by_chance / 4  # not so where the same users come back with new outcomes
    if are_copies and _distinct_share(learned.keys) >= _DISTINCT_BY_CELLS:
        return is_seen, is_seen
    is_copy = repeated(mixed(new), mixed(learned)) & _share_rows(learned, new)
    return is_copy, is_seen if (~is_seen).mean() >= _FEWEST_UNSEEN else is_copy


def _share_rows(learned: _Labelled, new: _Labelled) -> bool:
    """Returns whether two logs with few distinct keys have rows in common.

    Then a key's mean outcomes in the two agree better than those of independent samples do. This is the lower tail
    of a chi-square test: without common rows, each key's squared z-score has a mean of 1.
    """
    _, group = np.unique(np.concatenate([learned.keys, new.keys]), return_inverse=True)
    outcomes = np.concatenate([learned.outcomes, new.outcomes], dtype=float)
    is_new = np.arange(len(group)) >= len(learned.keys)
    sizes = np.bincount(group)
    new_sizes = np.bincount(group, is_new)
    residuals = outcomes - (np.bincount(group, outcomes) / sizes)[group]
    variances = np.bincount(group, residuals**2) * new_sizes * (sizes - new_sizes) / np.maximum(sizes**2 - sizes, 1)
    is_telling = variances > 1e-12
    if not is_telling.any():  # equal rows never differ in their outcome, as is the way of copies
        return True
    squared_scores = np.bincount(group, residuals * is_new)[is_telling] ** 2 / variances[is_telling]
    return bool(squared_scores.mean() < 1 - 2.5 * (2 / len(squared_scores)) ** 0.5)


def _distinct_share(keys: Keys) -> float:
    return len(np.unique(keys)) / len(keys) if len(keys) else 1.0


def _cell_keys(description: Description, rows: Columns, pools: Mapping[str, Pool], features: Sequence[str]) -> Keys:
    keys = np.zeros(len(rows["user"]), np.uint64)
    for name in features:
        slot = description.slot(name)
        cells = rows[slot]
        if slot in pools:
            cells = ids.scramble(pools[slot].take(cells, _VALUES_OF_A_LIST)).sum(axis=1)
        elif description.kinds[name] == "number":  # another file format may have kept fewer digits
            cells = cells.clip(-1e38, 1e38).astype(np.float32)
        keys = mixed([keys, cells])
    return keys


def _outcomes(description: Description, rows: Columns) -> Float32[np.ndarray, "rows tasks"]:
    """Returns the labels and amounts of stored or of staged rows."""
    columns = []
    for task in range(len(description.tasks)):
        labels = rows["labels"][:, task] if "labels" in rows else rows[f"label{task}"]
        columns.append(rows.get(f"amount{task}", labels))
    return np.stack(columns, axis=1, dtype=np.float32)


def _task_names(description: Description) -> UInt64[np.ndarray, " tasks"]:
    return ids.of_texts([task.name for task in description.tasks])


def _by_task(keys: Keys, description: Description) -> UInt64[np.ndarray, "rows tasks"]:
    return keys[:, None] ^ _task_names(description)[None]


def _concatenate(tables: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def in_parts(table: Columns, rows: Int64[np.ndarray, " rows"] | None = None) -> Iterator[Columns]:
    """Yields those rows, or all, a part at a time. Each has its number as `row`."""
    rows = np.arange(len(table["user"])) if rows is None else rows
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        part = rows[start : start + _ROWS_AT_A_TIME]
        yield {name: column[part] for name, column in table.items()} | {"row": part}
