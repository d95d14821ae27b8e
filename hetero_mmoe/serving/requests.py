"""One user's raw candidates and events, as the model takes them. The casts and joins are those of `prepare`."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArraysInMemory, Columns, Pool, PoolWriter
from hetero_mmoe.data.batching.cells import device_cells
from hetero_mmoe.data.batching.counts import UserCounter
from hetero_mmoe.data.clock import format_time, hour_and_weekday
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.event_keys import EventKeys, event_keys
from hetero_mmoe.data.fitted import NEXT_ITEM_SCORES, Fitted, slot
from hetero_mmoe.data.known_ids import KnownIds, known_ids, with_side_keys
from hetero_mmoe.data.own_items import IS_TARGET, ITEM, is_target
from hetero_mmoe.data.prepare.events import EventReader
from hetero_mmoe.data.prepare.rows import RowReader, pool_writer
from hetero_mmoe.data.prepare.table_ids import log_tables
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.data.unknown_ids import count_unknown
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.pretraining import Pretraining, pretraining_of
from hetero_mmoe.serving.engine import COUNTS, filled_to
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.objects import ObjectTable, Rows
from hetero_mmoe.tables.reader import Source

DTYPES = {"id": np.uint32, "ids": np.uint32, "index": np.int32, "number": np.float32, "vector": np.float32}


class Featurised(NamedTuple):
    user: UInt64[np.ndarray, " rows"]
    time: Int64[np.ndarray, " rows"]
    fields: dict[str, np.ndarray]
    next_item_fields: dict[str, np.ndarray]  # for the next-item model, which may be the only one
    key: UInt64[np.ndarray, " rows"]  # of an event: see `event_keys`

    def where(self, chosen: np.ndarray) -> "Featurised":
        cells = ({name: x[chosen] for name, x in own.items()} for own in (self.fields, self.next_item_fields))
        return Featurised(self.user[chosen], self.time[chosen], next(cells), next(cells), self.key[chosen])


def in_time_order(parts: Sequence[Featurised | None]) -> Featurised | None:
    """Returns one user's events together, or None if there are none. Within an instant, earlier parts come first."""
    if len(filled := [part for part in parts if part and len(part.time)]) < 2:
        return next(iter(filled), None)

    def joined(*cells: np.ndarray) -> np.ndarray:
        shape = np.max([x.shape for x in cells], axis=0)  # cells of `ids` differ in width
        return np.concatenate([filled_to(x, (len(x), *shape[1:])) for x in cells])

    return (whole := jax.tree.map(joined, *filled)).where(np.argsort(whole.time, stable=True))


def ids_fields(fitted: Fitted) -> tuple[str, ...]:
    return tuple(field.name for field in fitted.fields if field.kind == "ids")


def blank_candidates(fitted: Fitted) -> dict[str, np.ndarray]:
    """Returns one candidate's cells, all zero."""
    cells = {}
    for field in (field for field in fitted.fields if field.on_candidate):
        shape = {"id": (2,), "ids": (1, 2), "vector": (field.size,)}.get(field.kind, ())
        cells[field.name] = np.zeros((1, *shape), DTYPES[field.kind])
    return cells | ({COUNTS: np.zeros((1, *UserCounter(fitted).shape), np.float32)} if fitted.has_counts else {})


@dataclass(frozen=True)
class Featuriser:
    description: Description
    fitted: Fitted
    sides: list[Columns]
    pools: dict[str, Pool]  # the cells of the side tables
    max_ids: int
    log: Log | None = None  # the model's own, which an export lacks
    exported_ids: KnownIds = dataclasses.field(default_factory=dict)  # what an export has in place of the log's

    @functools.cached_property
    def known_ids(self) -> KnownIds:
        """The ids that training met."""
        return known_ids(self.log) if isinstance(self.log, Store) else self.exported_ids

    def respell(self, column: str, texts: pa.Array) -> pa.Array:
        """Returns a column's ids in the spelling of training. Each is judged by itself."""
        known = self._matched_columns.get(folded(column))
        return known.respell(texts) if known else texts

    def user_fingerprints(self, texts: pa.Array) -> UInt64[np.ndarray, " rows"]:
        """Returns the fingerprints of users' ids as candidates and events get them."""
        return ids.fingerprint(self.respell(str(self.description.user), texts))

    @functools.cached_property
    def pretraining(self) -> Pretraining | None:
        return pretraining_of(self.fitted)

    @property
    def next_item(self) -> Fitted | None:
        """What is fitted for the next-item model, if there is one."""
        return self.fitted if self.description.next_item else self.pretraining and self.pretraining.fitted

    def candidates(self, table: ObjectTable, unknown: Counter[str] | None = None) -> Featurised:
        """Returns the model's inputs for a table with at least one row. Its unknown ids are added to `unknown`."""
        pools = pool_writer(self.description, ArraysInMemory(), self.pools)
        source, features = (
            dataclasses.replace(self.description.impressions, path="candidates", table=table),
            list(self.description.features),
        )
        ((_, columns, _),) = self._row_reader(pools).read(source, features, [])
        return self._finished(columns, pools.pools(), "on_candidate", unknown)

    def events(
        self,
        events: Rows | None,
        impressions: Rows | None,
        latest: int | None = None,
        unknown: Counter[str] | None = None,
    ) -> Featurised | None:
        """Returns the events in the store's order, or None if there are none. One after `latest` is refused."""
        description, history = self.description, self.description.history
        sources = {}
        for name, rows in {"events": events, "impressions": impressions}.items():
            if rows is not None and (table := ObjectTable(rows, name)).length:
                trained = (name == "events" and history and history.events) or description.impressions
                sources[name] = Source(name, notation=trained.notation, table=table)
        if not sources:
            return None
        if history is None:
            raise InputError("The model was trained without `history`, so it has no use for events.")
        if "impressions" in sources and not history.from_impressions:
            raise InputError("The model's histories have no impressions. Pass `events` alone.")

        pools, parts = pool_writer(description, ArraysInMemory(), self.pools), list[Columns]()
        reader = EventReader(self._row_reader(pools), history, pools, parts.append, self.known_ids)
        for name, source in sources.items():
            (reader.add_table if name == "events" and history.events else reader.add_log)(source)
        if reader.anonymous:
            raise InputError(f"{reader.anonymous:,} events have no {description.user!r}. Fill it, or leave them out.")
        if latest is not None and reader.latest > latest:
            raise InputError(
                f"An event is dated {format_time(reader.latest, 'UTC')} UTC, which is in the future, and would block "
                "all earlier ones. Mend its time, or pass `before` to leave such events out."
            )
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if unknown is not None:
            unknown.update(reader.unknown)
        if not len(columns["time"]):
            return None
        if description.clock:
            columns["time"] = description.clock.last_tick(columns["time"], columns["until"])
        order = np.lexsort((columns["tie"], columns["time"], columns["user"]))
        in_order = {name: column[order] for name, column in columns.items()}
        return self._finished(in_order, pools.pools(), "on_event", unknown)

    def logged_events(self, user: int) -> Featurised | None:
        assert self.log is not None
        start, end = (np.searchsorted(self.log.events["user"], np.uint64(user), side) for side in ("left", "right"))
        own = {name: np.array(column[start:end]) for name, column in self.log.events.items()}
        return self._finished(own, self.log.pools, "on_event") if end > start else None

    def item_cells(self, stored: Columns) -> dict[str, np.ndarray]:
        """Returns items' stored columns as the next-item model takes them."""
        log, fitted = Log(self.description, {}, {}, self.pools), self.next_item
        assert fitted is not None
        fields = (field for field in fitted.fields if field.on_candidate)
        return {x.name: device_cells(log, fitted, x, stored[slot(log, x)], self.max_ids) for x in fields}

    @functools.cached_property
    def _event_keys(self) -> EventKeys:
        return event_keys((self.description, self.sides))

    @functools.cached_property
    def _matched_columns(self) -> KnownIds:
        """The columns whose ids are respelled, by folded name."""
        known = with_side_keys(self.known_ids, self.description, self.sides)
        sources = log_tables(self.description)
        exact = [name for name in known if any(source.notation.has_exact_ids(name) for source in sources)]
        return {folded(name): column for name, column in known.items() if name not in exact}

    def _row_reader(self, pools: PoolWriter) -> RowReader:
        return RowReader(self.description, self.sides, pools, respell=lambda _, name, texts: self.respell(name, texts))

    def _finished(
        self, columns: Columns, pools: dict[str, Pool], side: str, unknown: Counter[str] | None = None
    ) -> Featurised:
        """Returns stored columns as the model takes them. `ids` are as wide as in training, if that will do."""
        if unknown is not None:
            unknown.update(count_unknown(self.description, self.known_ids, columns, pools))
        hour, weekday = hour_and_weekday(columns["time"], self.description.timezone)
        stored, log = columns | {"hour": hour, "weekday": weekday}, Log(self.description, {}, {}, pools)

        def fields(fitted: Fitted) -> dict[str, np.ndarray]:
            found = {}
            for field in (x for x in fitted.fields if getattr(x, side) and x.name not in NEXT_ITEM_SCORES):
                cells = device_cells(log, fitted, field, stored[slot(log, field)], self.max_ids)
                if field.kind == "ids" and not cells[:, (usual := fitted.widths[field.name]) :].any():
                    cells = cells[:, :usual]
                found[field.name] = cells
            return found

        of_next_item = fields(self.next_item) if self.next_item else {}
        if (task := self.description.recommends) and side == "on_event":
            of_next_item[ITEM] = columns[self.description.slot(str(self.description.item))]
            of_next_item[IS_TARGET] = is_target(task, columns["engagement"])
        of_ranker = {} if self.description.next_item else fields(self.fitted)
        key = self._event_keys.of(self.description, columns) if side == "on_event" else columns["user"]
        return Featurised(columns["user"], columns["time"], of_ranker, of_next_item, key)
