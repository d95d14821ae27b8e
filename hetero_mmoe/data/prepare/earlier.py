"""Brings what a trained model's store holds into a new store: all its events, and the rows that it has yet to learn.

A new log may overlap the earlier one by any amount. Where both have an event or a row, the new log's counts.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow.parquet as pq
from jaxtyping import Bool, Int64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArrayFolder, Columns, PoolWriter
from hetero_mmoe.data.clock import Clock
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.event_keys import Keys, event_keys, mixed, repeated
from hetero_mmoe.data.prepare.events import EventReader
from hetero_mmoe.data.prepare.join import Join
from hetero_mmoe.data.prepare.rows import POOLED, blank
from hetero_mmoe.data.prepare.splits import ALL_ROWS, SplitRule
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.data.store import NAMES, Store
from hetero_mmoe.errors import InputError

_ROWS_AT_A_TIME = 1 << 18
_Flags = Bool[np.ndarray, "rows tasks"]


@dataclasses.dataclass(frozen=True)
class Earlier:
    store: Store
    model: str  # a hash of the model's files
    has_learned: bool  # from the store's training rows. Not so if a warm start kept its starting model
    all_rows: bool = False  # whether the new store is to judge that model, with every row as a test row


class Carrier:
    """Works beside `build_store`. `counts` has what the user is told."""

    def __init__(
        self, earlier: Earlier, description: Description, sides: Sequence[Columns], pools: PoolWriter, database: Staging
    ) -> None:
        self._earlier, self._store, self._description = earlier, earlier.store, description
        self._sides, self._pools, self._database = sides, pools, database
        self._keys = event_keys((description, sides), (self._store.description, self._store.sides))
        self._new_events = [np.zeros(0, np.uint64)]
        item = self._store.manifest["item"]
        self.item = item if description.features.get(item) == "id" else None
        self._learned, self._repeats_rows = self._learned_keys(), bool(description.next_item)
        self.counts = dict.fromkeys(("events", "repeated_events", "rows", "learned_rows", "open_rows"), 0)
        self.until = self._store.description.clock.last if self._store.description.clock else None  # of the earlier log

    def keep_new(self, events: Columns) -> None:
        """Stages events of the new log."""
        clock, time = self._store.description.clock, events["time"]
        as_earlier = events | {"time": clock.last_tick(time, events["until"]) if clock else time}
        self._new_events.append(self._keys.of(self._description, as_earlier))
        self._database.insert("events", events)

    def clock(self, found: Clock) -> Clock:
        """Returns the clock of both logs. One day may be too short to show how times tick and are rounded."""
        if not (old := self._store.description.clock):
            return found
        grids = {x: {*map(tuple, [*old.rounding.get(x, ()), *found.rounding.get(x, ())])} for x in old.rounding}
        rounding = found.rounding | {role: sorted(own) for role, own in grids.items()}
        return Clock(min(old.first, found.first), found.last, math.gcd(old.tick, found.tick), rounding)

    def stage_events(self, gatherer: EventReader) -> None:
        """Adds the earlier events that the new log lacks. All of the new log's must be staged by now."""
        store, history = self._store, self._description.history
        if self._earlier.all_rows and self._description.next_item:
            self._database.row('CREATE TABLE judged AS SELECT "user", time, until FROM events')
        if not (history and store.events):
            return
        for batch in pq.ParquetFile(store.path / NAMES).iter_batches():
            self._database.insert("names", {name: batch[name] for name in batch.schema.names})
        old = np.concatenate([self._keys.of(store.description, part) for part in _parts(store.events, None)])
        rows = 1 + np.flatnonzero(~repeated(old[1:], np.concatenate(self._new_events)))
        self.counts |= {"events": len(rows), "repeated_events": len(old) - 1 - len(rows)}
        for part in _parts(store.events, rows):
            own = {name: part[name] for name in ("user", "time", "engagement")} | {"until": part["time"] + 1}
            self._database.insert(
                "events", gatherer.tied(own | self._fields(part, [*history.features, *history.outcomes]))
            )

    def stage_rows(self, rule: SplitRule, clock: Clock | None) -> SplitRule:
        """Settles the new rows' splits, and adds to the training rows the earlier ones that are yet to be learned."""
        database, description = self._database, self._description
        if self._earlier.all_rows:
            if description.next_item and clock:
                known = f'SELECT "user", {clock.last_tick_in_sql} AS time FROM judged'
                own = f'SELECT * FROM impressions SEMI JOIN ({known}) USING ("user", time)'
                database.row(f"CREATE OR REPLACE TABLE impressions AS {own}")
            return ALL_ROWS
        usable = "".join(f", true AS usable{task}" for task in range(len(description.tasks)))
        placed = f"SELECT * REPLACE (({rule.expression})::TINYINT AS source){usable} FROM impressions"
        database.row(f"CREATE OR REPLACE TABLE impressions AS {placed}")
        if description.time and not description.next_item:
            new, unlearned = [], 0
            for part in database.columns("SELECT * FROM impressions"):
                new.append(self._row_keys(description, part))
                unlearned += int((~self._is_learned(new[-1]).all(axis=1) & (part["source"] == 0)).sum())
            (judged_from,) = database.row("SELECT coalesce(min(time), 0) FROM impressions WHERE source > 0")
            self._stage_unlearned(np.concatenate(new), judged_from)
            # With nothing new in them, the training rows are there to be used again, as for a new feature.
            self._repeats_rows = not unlearned
        return SplitRule("source", rule.training_end)

    def unlearned(self, rows: Columns) -> Columns:
        """Returns those of the sorted rows that have a task to learn or to judge. Only such tasks stay `final`."""
        description = self._description
        is_learned = self._is_learned(self._row_keys(description, rows))
        if self._earlier.all_rows:
            self.counts["learned_rows"] += int(is_learned.any(axis=1).sum())
            return rows
        is_learned &= ((rows["split"] > 0) | (not self._repeats_rows))[:, None]
        usable = np.stack([rows.pop(f"usable{task}") for task in range(len(description.tasks))], axis=1)
        rows |= {"final": rows["final"] & usable & ~is_learned, "usable": usable}
        self.counts["learned_rows"] += int((is_done := is_learned.all(axis=1)).sum())
        return {name: column[~is_done] for name, column in rows.items()}

    def write_learned(self, folder: ArrayFolder) -> None:
        folder.append("learned", {"keys": self._learned})

    def _stage_unlearned(self, new: Keys, judged_from: int) -> None:
        store, description = self._store, self._description
        before = {task.name: i for i, task in enumerate(store.description.tasks)}
        old = np.concatenate([self._row_keys(store.description, part) for part in _parts(store.impressions, None)])
        time, (usable, is_open) = store.impressions["time"], np.zeros((2, len(old), len(description.tasks)), bool)
        for i, j in ((i, before[x.name]) for i, x in enumerate(description.tasks) if x.name in before):
            has_label = store.impressions["usable"][:, j] if "usable" in store.impressions else True
            is_open[:, i] = has_label & (time + store.description.labels[j].window > (self.until or 0))
            usable[:, i] = has_label & ~is_open[:, i]
        usable &= ~self._is_learned(old)
        is_only_there = ~repeated(old, new)
        rows = np.flatnonzero(usable.any(axis=1) & (time < judged_from) & is_only_there)
        self.counts |= {"rows": len(rows), "open_rows": int((is_open.any(axis=1) & is_only_there).sum())}
        like = next(self._database.columns("SELECT * FROM impressions LIMIT 1"))
        for part in _parts(store.impressions, rows):
            columns = {name: np.zeros(len(part["row"]), x.dtype) for name, x in like.items()}
            columns |= {
                name: part[name] for name in ("user", "time", "weight", "request") if name in like.keys() & part
            }
            columns |= self._fields(part, [*description.features, *description.training_only])
            for i, j in ((i, before[x.name]) for i, x in enumerate(description.tasks) if x.name in before):
                columns |= {f"label{i}": part["labels"][:, j], f"usable{i}": usable[part["row"], i]}
                columns |= {f"{x}{i}": part[f"{x}{j}"] for x in ("amount", "truth") if f"{x}{j}" in part}
            self._database.insert("impressions", {x: columns[x] for x in like} | {"position": -1 - part["row"]})

    def _fields(self, old: Columns, names: Iterable[str]) -> Columns:
        """Returns earlier rows' fields under today's slots. A new one comes from the side tables, or is missing."""
        before, description, found = self._store.description, self._description, {}
        stored = {x: old[before.slot(x)] for x in before.kinds if before.slot(x) in old}
        keys = {x: cells for x, cells in stored.items() if before.kinds[x] == "id"} | {description.user: old["user"]}
        join = Join(description.tables, self._sides, keys.get, old["time"], Counter())
        for name in names:
            slot, kind = description.slot(name), description.kinds[name]
            if name not in stored or before.kinds[name] != kind:
                found[slot] = blank(kind, len(old["user"])) if (joined := join.column(slot)) is None else joined
            elif kind not in POOLED:
                found[slot] = stored[name]
            else:
                pool, width = self._store.pools[before.slot(name)], self._pools.longest[slot]
                if kind == "vector" and width and pool.longest not in (0, width):
                    raise InputError(f"The vectors of {name!r} have {width} numbers, and the model's {pool.longest}.")
                found[slot] = self._pools.copy(slot, pool, stored[name])
        return found

    def _row_keys(self, description: Description, rows: Columns) -> Keys:
        return mixed([rows["user"], rows["time"], *([rows[description.slot(self.item)]] if self.item else [])])

    def _learned_keys(self) -> Keys:
        """Returns, sorted, a key for each row and task that the model or one before it was trained on."""
        store, training = self._store, self._store.rows("train")
        parts = [ArrayFolder(store.path, store.manifest["arrays"]).read("learned").get("keys", np.zeros(0, np.uint64))]
        if self._earlier.has_learned and store.description.time:
            for part in _parts(store.impressions, np.arange(training.stop)):
                parts.append(_by_task(self._row_keys(store.description, part), store.description)[part["final"]])
        return np.unique(np.concatenate([*parts, np.zeros(1, np.uint64)]))

    def _is_learned(self, rows: Keys) -> _Flags:
        return ids.positions(self._learned, _by_task(rows, self._description)) >= 0


def _by_task(rows: Keys, description: Description) -> np.ndarray:
    return rows[:, None] ^ ids.of_texts([task.name for task in description.tasks])[None]


def _parts(table: Columns, rows: Int64[np.ndarray, " rows"] | None) -> Iterator[Columns]:
    """Yields those rows, or all, a part at a time. Each has its number as `row`."""
    rows = np.arange(len(table["user"])) if rows is None else rows
    for at in (rows[start : start + _ROWS_AT_A_TIME] for start in range(0, len(rows), _ROWS_AT_A_TIME)):
        yield {name: column[at] for name, column in table.items()} | {"row": at}
