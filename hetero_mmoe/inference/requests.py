"""One user's raw candidates and events, as the model takes them. The casts and joins are those of `prepare`."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, UInt64

from hetero_mmoe.data.arrays import ArraysInMemory, Columns, Pool, PoolWriter
from hetero_mmoe.data.batching.cells import device_cells
from hetero_mmoe.data.clock import format_time, hour_and_weekday
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.fitted import NEXT_ITEM_SCORES, Fitted, slot
from hetero_mmoe.data.own_items import IS_TARGET, ITEM, is_target
from hetero_mmoe.data.prepare.events import EventReader
from hetero_mmoe.data.prepare.rows import RowReader, pool_writer
from hetero_mmoe.data.pretraining import Pretraining, pretraining_of
from hetero_mmoe.data.store import Log
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.objects import ObjectTable, Rows
from hetero_mmoe.tables.reader import Source


class Featurised(NamedTuple):
    user: UInt64[np.ndarray, " rows"]
    time: Int64[np.ndarray, " rows"]
    fields: dict[str, np.ndarray]
    next_item_fields: dict[str, np.ndarray]  # for the next-item model, which may be the only one

    def where(self, chosen: np.ndarray) -> "Featurised":
        cells = ({name: x[chosen] for name, x in own.items()} for own in (self.fields, self.next_item_fields))
        return Featurised(self.user[chosen], self.time[chosen], *cells)


@dataclass(frozen=True)
class Featuriser:
    description: Description
    fitted: Fitted
    sides: list[Columns]
    pools: dict[str, Pool]  # the cells of the side tables
    max_ids: int

    @functools.cached_property
    def pretraining(self) -> Pretraining | None:
        return pretraining_of(self.fitted)

    @property
    def next_item(self) -> Fitted | None:
        """What is fitted for the next-item model, if there is one."""
        return self.fitted if self.description.next_item else self.pretraining and self.pretraining.fitted

    def candidates(self, table: ObjectTable) -> Featurised:
        """Returns the model's inputs for a table with at least one row."""
        pools = pool_writer(self.description, ArraysInMemory(), self.pools)
        source, features = (
            dataclasses.replace(self.description.impressions, path="candidates", table=table),
            list(self.description.features),
        )
        ((_, columns, _),) = RowReader(self.description, self.sides, pools).read(source, features, [])
        return self._finished(columns, pools, "on_candidate")

    def events(self, events: Rows | None, impressions: Rows | None, latest: int | None = None) -> Featurised | None:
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
        reader = EventReader(RowReader(description, self.sides, pools), history, pools, parts.append)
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
        if description.clock:
            columns["time"] = description.clock.last_tick(columns["time"], columns["until"])
        order = np.lexsort((columns["tie"], columns["time"], columns["user"]))
        return self._finished({name: column[order] for name, column in columns.items()}, pools, "on_event")

    def _finished(self, columns: Columns, writer: PoolWriter, side: str) -> Featurised:
        """Returns stored columns as the model takes them. `ids` are as wide as in training, if that will do."""
        hour, weekday = hour_and_weekday(columns["time"], self.description.timezone)
        stored, log = columns | {"hour": hour, "weekday": weekday}, Log(self.description, {}, {}, writer.pools())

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
        return Featurised(columns["user"], columns["time"], of_ranker, of_next_item)
