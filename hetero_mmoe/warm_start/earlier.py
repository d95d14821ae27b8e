"""Brings what a trained model's store holds into a new store: all its events, and the rows that it has yet to learn.

A new log may overlap the earlier one by any amount. Where both have an event or a row, the new log's counts.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow.parquet as pq
from jaxtyping import Int64, UInt64

from hetero_mmoe.data.arrays import ArrayFolder, Columns, PoolWriter
from hetero_mmoe.data.clock import Clock
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.event_keys import event_keys, repeated
from hetero_mmoe.data.known_ids import id_columns, stored_ids
from hetero_mmoe.data.prepare.events import EventReader
from hetero_mmoe.data.prepare.join import Join
from hetero_mmoe.data.prepare.rows import POOLED, blank
from hetero_mmoe.data.prepare.splits import ALL_ROWS, SplitRule
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.data.store import NAMES, SPLITS, Store
from hetero_mmoe.data.tally import tally
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.times import DAY
from hetero_mmoe.warm_start.erasure import Users, ids_only_of
from hetero_mmoe.warm_start.learned_rows import Learned, Recognised, in_parts


@dataclasses.dataclass(frozen=True)
class Earlier:
    store: Store
    model: str  # a hash of the model's files, and of the users to forget
    has_learned: bool  # from the store's training rows. Not so if a warm start kept its starting model
    all_rows: bool = False  # whether the new store is to judge that model, with every row as a test row
    features: tuple[str, ...] = ()  # those that the model reads
    forget: Users = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    @functools.cached_property
    def erased_ids(self) -> dict[str, UInt64[np.ndarray, " ids"]]:
        """By column, the ids that go with the users to forget."""
        return ids_only_of(self.forget, self.store)

    def learned(self, description: Description, sides: Sequence[Columns]) -> Learned:
        return Learned(self.store, self.has_learned, self.features, description, sides)


class Carrier:
    """Works beside `build_store`. `counts` has what the user is told."""

    def __init__(
        self, earlier: Earlier, description: Description, sides: Sequence[Columns], pools: PoolWriter, database: Staging
    ) -> None:
        self._earlier, self._store, self._description = earlier, earlier.store, description
        self._sides, self._pools, self._database = sides, pools, database
        self._keys = event_keys((description, sides), (self._store.description, self._store.sides))
        self._new_events = [np.zeros(0, np.uint64)]
        self._learned = earlier.learned(description, sides)
        self._recognised: Recognised  # by the staged rows' `number`
        self._repeats_rows = False
        self.counts = dict.fromkeys(("events", "repeated_events", "rows", "learned_rows", "open_rows"), 0)
        clock = self._store.description.clock
        self._until = clock.last if clock else None  # of the earlier log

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
        old = np.concatenate([self._keys.of(store.description, part) for part in in_parts(store.events)])
        rows = 1 + np.flatnonzero(~repeated(old[1:], np.concatenate(self._new_events)))
        self.counts["repeated_events"] = len(old) - 1 - len(rows)
        rows = rows[~np.isin(store.events["user"][rows], self._earlier.forget)]
        self.counts["events"] = len(rows)
        self._stage_names(rows)
        for part in in_parts(store.events, rows):
            own = {name: part[name] for name in ("user", "time", "engagement")} | {"until": part["time"] + 1}
            self._database.insert(
                "events", gatherer.tied(own | self._fields(part, [*history.features, *history.outcomes]))
            )

    @functools.cached_property
    def shares_after(self) -> int | None:
        """The time after which the shares of `split` apply. A log with no later row is cut as it was last time."""
        for time in (self._until, self._store.manifest.get("shares_after")):
            if time is not None and self._database.row(f"SELECT 1 FROM impressions WHERE time > {time} LIMIT 1"):
                return time
        return None

    def stage_rows(self, rule: SplitRule, clock: Clock | None) -> SplitRule:
        """Settles the new rows' splits, and adds to the training rows the earlier ones that are yet to be learned."""
        database, description = self._database, self._description
        if self._earlier.all_rows:
            if description.next_item and clock:
                known = f'SELECT "user", {clock.last_tick_in_sql} AS time FROM judged'
                own = f'SELECT * FROM impressions SEMI JOIN ({known}) USING ("user", time)'
                database.row(f"CREATE OR REPLACE TABLE impressions AS {own}")
            return ALL_ROWS
        rule = self._split_within_instants(rule)
        usable = "".join(f", true AS usable{task}" for task in range(len(description.tasks)))
        # Positions start again in each of up to three tables. Number 0 is left for the rows of the earlier log.
        number = "1 + 3 * position + impressions.source AS number"
        placed = f"SELECT * REPLACE (({rule.expression})::TINYINT AS source), {number}{usable} FROM impressions"
        database.row(f"CREATE OR REPLACE TABLE impressions AS {placed}")
        staged = database.columns('SELECT *, number AS "row" FROM impressions')
        self._recognised = self._learned.recognise(staged, self._pools.pools())
        training = database.columns("SELECT number FROM impressions WHERE source = 0")
        new_labels = sum((~self._recognised.is_learned[part["number"]]).sum() for part in training)
        # With nothing new in them, the training rows are there to be used again, as for a new feature.
        self._repeats_rows = bool(description.next_item) or not new_labels
        if not description.time:  # no earlier row comes along, and a new feature may have moved rows between splits
            self._repeats_rows |= bool(description.features.keys() - self._store.description.features.keys())
        elif self._store.description.time and not description.next_item:
            self._stage_unlearned()
        return SplitRule("source", rule.training_end)

    def unlearned(self, rows: Columns) -> Columns:
        """Returns those of the sorted rows that have a task to learn or to judge. Only such tasks stay `final`."""
        if self._earlier.all_rows:
            return rows
        number = rows.pop("number")
        is_learned = np.where(
            (rows["split"] > 0)[:, None],
            self._recognised.may_be_learned[number],
            self._recognised.is_learned[number] & (not self._repeats_rows),
        )
        usable = np.stack([rows.pop(f"usable{task}") for task in range(len(self._description.tasks))], axis=1)
        rows |= {"final": rows["final"] & usable & ~is_learned, "usable": usable}
        is_done = is_learned.all(axis=1)
        self.counts["learned_rows"] += int(is_done.sum())
        return {name: column[~is_done] for name, column in rows.items()}

    def write_learned(self, folder: ArrayFolder) -> None:
        self._learned.write(folder, self._earlier.forget)

    def _split_within_instants(self, rule: SplitRule) -> SplitRule:
        """Returns a rule for shares that no cut in time can give, as on a day with dates only.

        It takes the users of an instant in a random order. So a user's rows of that instant stay in one split, and
        no training row is later than one that is judged.
        """
        valid = self._description.split.valid
        test = self._description.split.test
        if rule.training_end is None or not (isinstance(valid, float) and isinstance(test, float)):
            return rule
        is_later = "true" if self.shares_after is None else f"time > {self.shares_after}"
        rows, splits = self._database.row(
            f"SELECT count(*), count(DISTINCT {rule.expression}) FROM impressions WHERE {is_later}"
        )
        if splits == len(SPLITS):
            return rule
        # The golden ratio moves each user's place from day to day, so that other users are held out.
        place = f'CASE WHEN "user" = 0 THEN lot ELSE ("user" / 2 ** 64 + abs(time) / {DAY} * 0.618034) % 1 END'
        at_that_time = "count(*) OVER (PARTITION BY time)"
        from_then_on = "count(*) OVER (ORDER BY time DESC)"
        share_after = f"({from_then_on} - ({place}) * {at_that_time}) / {rows}"
        return SplitRule(
            f"CASE WHEN {share_after} <= {test} THEN 2 WHEN {share_after} <= {valid + test} THEN 1 ELSE 0 END"
        )

    def _stage_names(self, events: Int64[np.ndarray, " rows"]) -> None:
        """Adds the texts of the ids that those earlier events have, and so of none that only erased users had."""
        store = self._store
        slots = id_columns(store.description).values()
        parts = in_parts(store.events, events)
        used = tally(cells for part in parts for slot in slots for cells in stored_ids(part, slot, store.pools)).ids
        for batch in pq.ParquetFile(store.path / NAMES).iter_batches():
            is_used = np.isin(batch["id"].to_numpy(), used)
            self._database.insert("names", {name: batch[name].filter(is_used) for name in batch.schema.names})

    def _stage_unlearned(self) -> None:
        store, description = self._store, self._description
        staged = self._database.columns("SELECT * FROM impressions")
        new = np.concatenate([self._learned.time_keys(description, part) for part in staged])
        (judged_from,) = self._database.row("SELECT coalesce(min(time), 0) FROM impressions WHERE source > 0")
        before = {task.name: i for i, task in enumerate(store.description.tasks)}
        old = np.concatenate([self._learned.time_keys(store.description, part) for part in in_parts(store.impressions)])
        time, (usable, is_open) = store.impressions["time"], np.zeros((2, len(old), len(description.tasks)), bool)
        for i, j in ((i, before[x.name]) for i, x in enumerate(description.tasks) if x.name in before):
            has_label = store.impressions["usable"][:, j] if "usable" in store.impressions else True
            is_open[:, i] = has_label & (time + store.description.labels[j].window > (self._until or 0))
            usable[:, i] = has_label & ~is_open[:, i]
        usable &= ~self._learned.has_time_keys(old)
        is_only_there = ~repeated(old, new) & ~np.isin(store.impressions["user"], self._earlier.forget)
        rows = np.flatnonzero(usable.any(axis=1) & (time < judged_from) & is_only_there)
        self.counts |= {"rows": len(rows), "open_rows": int((is_open.any(axis=1) & is_only_there).sum())}
        like = next(self._database.columns("SELECT * FROM impressions LIMIT 1"))
        for part in in_parts(store.impressions, rows):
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
