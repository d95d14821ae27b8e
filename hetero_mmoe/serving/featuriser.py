"""Raw candidates and events as a network takes them. The casts and joins are those of `prepare`, so they agree."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Int64, UInt64

from hetero_mmoe.batch import Field
from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArraysInMemory, Columns, Pool, PoolWriter, RequestPoolWriter
from hetero_mmoe.data.batching.cells import Cells, to_device_cells
from hetero_mmoe.data.clock import format_time, hour_and_weekday
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.event_keys import EventKeys, event_keys
from hetero_mmoe.data.fitted import COMPUTED, Fitted, find_column
from hetero_mmoe.data.item_counts.events import ItemEvents, gather_ids, make_item_events
from hetero_mmoe.data.item_counts.settings import ItemCountSettings, read_settings
from hetero_mmoe.data.known_ids import KnownIds, known_ids, with_side_keys
from hetero_mmoe.data.prepare.events import EventReader, add_tie_breaker
from hetero_mmoe.data.prepare.list_timelines import TimelineWriter
from hetero_mmoe.data.prepare.rows import RowReader
from hetero_mmoe.data.prepare.scoring_log import NameListener
from hetero_mmoe.data.prepare.table_ids import log_tables
from hetero_mmoe.data.ranges import expand_ranges
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.data.unknown_ids import count_unknown
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.cells import COUNTED_IDS, pad_to
from hetero_mmoe.serving.recommender.inputs import NetworkFields, divide_fields, make_past_item_cells
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.objects import ObjectTable, RawRows
from hetero_mmoe.tables.reader import Source, column_of

_NO_USE_FOR_IMPRESSIONS = "The model's histories have no impressions. Pass `events` alone."


class Featurised(NamedTuple):
    """Some candidates, or some events."""

    user: UInt64[np.ndarray, " rows"]
    time: Int64[np.ndarray, " rows"]
    fields: Cells  # for the ranker, if there is one
    next_item_fields: Cells  # for the next-item model, if there is one. It has its own vocabularies and scales
    key: UInt64[np.ndarray, " rows"] | None = None  # tells an event that is both logged and posted: see `event_keys`

    def select(self, rows: np.ndarray | slice) -> "Featurised":
        """Returns the rows that a mask, an array of positions or a slice selects."""
        fields = {name: column[rows] for name, column in self.fields.items()}
        next_item_fields = {name: column[rows] for name, column in self.next_item_fields.items()}
        key = None if self.key is None else self.key[rows]
        return Featurised(self.user[rows], self.time[rows], fields, next_item_fields, key)


class ListedHistory(NamedTuple):
    """The events of one set of `history.lists`, and the candidates that bring it."""

    rows: Int64[np.ndarray, " rows"]
    events: Featurised


def merge_events(groups: Sequence[Featurised | None]) -> Featurised | None:
    """Returns one user's events in time order, or None if there are none. In an instant, earlier groups come first."""
    filled = [group for group in groups if group and len(group.time)]
    if not filled:
        return None
    if len(filled) == 1:
        return filled[0]
    events = jax.tree.map(_concatenate_padded, *filled)
    return events.select(np.argsort(events.time, stable=True))


def _concatenate_padded(*columns: np.ndarray) -> np.ndarray:
    """Cells of `ids` differ in width, so the narrower ones are padded."""
    _, *cell_shape = np.max([column.shape for column in columns], axis=0)
    return np.concatenate([pad_to(column, (len(column), *cell_shape)) for column in columns])


@dataclass(frozen=True)
class Featuriser:
    """Reads raw rows for one model. Where a method takes `unknown_ids`, it adds the ids that training never met."""

    description: Description
    fitted: Fitted
    sides: list[Columns]  # the side tables
    pools: dict[str, Pool]  # their lists of ids and their vectors
    max_ids: int
    log: Log | None = None  # the model's own, which an export lacks
    exported_ids: KnownIds = dataclasses.field(default_factory=dict)  # what an export has in place of the log's

    @functools.cached_property
    def networks(self) -> NetworkFields:
        return divide_fields(self.description, self.fitted)

    @functools.cached_property
    def item_count_settings(self) -> ItemCountSettings | None:
        return read_settings(self.fitted)

    @functools.cached_property
    def known_ids(self) -> KnownIds:
        """The ids that training met."""
        if isinstance(self.log, Store):
            return known_ids(self.log)
        return self.exported_ids

    def read_candidates(
        self, table: ObjectTable, unknown_ids: Counter[str] | None = None
    ) -> tuple[Featurised, list[ListedHistory]]:
        """Reads a table that has at least one row. Only with `history.lists` do the rows bring histories."""
        description = self.description
        pools = RequestPoolWriter(self.pools)
        source = Source("candidates", notation=description.impressions.notation, table=table)
        row_reader = self._make_row_reader(pools)
        reader = row_reader.reader(source)
        ((chunk, columns, _),) = row_reader.read(reader, list(description.features), description.list_columns)
        candidates = self._featurise(columns, pools.pools(), unknown_ids, are_events=False)
        if not description.lists:
            return candidates, []

        arrays = ArraysInMemory()
        ranges = TimelineWriter(row_reader, arrays).add_chunk(chunk, columns)
        events = self._featurise(arrays.read("events"), pools.pools(), unknown_ids, are_events=True)
        histories = []
        for start in np.unique(ranges["start"]):
            rows = np.flatnonzero(ranges["start"] == start)
            histories.append(ListedHistory(rows, events.select(np.arange(start, ranges["end"][rows[0]]))))
        return candidates, histories

    def read_events(
        self,
        events: RawRows | None,
        impressions: RawRows | None,
        latest: int | None = None,
        unknown_ids: Counter[str] | None = None,
        with_keys: bool = False,
    ) -> Featurised | None:
        """Returns the events in the store's order, or None if there are none. One after `latest` is refused.

        They have a `key` only `with_keys`.
        """
        sources = self._make_event_sources(events, impressions)
        history = self.description.history
        if sources and history is None:
            raise InputError(f"{self.description.explain_no_events()}, so it has no use for events.")
        if history and "impressions" in sources and not history.from_impressions:
            raise InputError(_NO_USE_FOR_IMPRESSIONS)
        pools = RequestPoolWriter(self.pools)
        tables = self._read_event_tables(sources, self._make_row_reader(pools), pools, latest, unknown_ids)
        if not tables:
            return None
        featurised = self._featurise(tables["events"], pools.pools(), unknown_ids, are_events=True)
        return self._add_keys(featurised, tables["events"]) if with_keys else featurised

    def read_item_events(
        self,
        events: RawRows | None,
        impressions: RawRows | None,
        latest: int | None = None,
        unknown_ids: Counter[str] | None = None,
    ) -> ItemEvents | None:
        """Returns any users' events as the item counts take them."""
        settings = self.item_count_settings
        assert settings is not None
        texts = ids.IdTexts()
        pools = RequestPoolWriter(self.pools)
        row_reader = self._make_row_reader(pools, texts.add if self.description.recommends else None)
        tables = self._read_event_tables(self._make_event_sources(events, impressions), row_reader, pools, latest, None)
        if unknown_ids is not None and "shown" in tables:
            unknown_ids.update(count_unknown(self.description, self.known_ids, tables["shown"], {}))
        parts = [make_item_events(self.description, settings, columns) for columns in tables.values()]
        return ItemEvents.concatenate(parts).with_texts(texts) if parts else None

    def read_logged_events(self, user: int) -> Featurised | None:
        """Returns a user's events in the model's log, or None if there are none."""
        return self.read_logged_histories([user])[0]

    def read_logged_histories(self, users: Sequence[int]) -> list[Featurised | None]:
        """Does the same for several users at once."""
        assert self.log is not None
        fingerprints = np.array(users, np.uint64)
        start = np.searchsorted(self.log.events["user"], fingerprints, side="left")
        end = np.searchsorted(self.log.events["user"], fingerprints, side="right")
        _, rows = expand_ranges(start, end)
        if not len(rows):
            return [None] * len(users)
        columns = {name: column[rows] for name, column in self.log.events.items()}
        events = self._add_keys(self._featurise(columns, self.log.pools, None, are_events=True), columns)
        bounds = itertools.pairwise([0, *np.cumsum(end - start).tolist()])
        return [events.select(slice(first, last)) if first < last else None for first, last in bounds]

    def read_user(self, user: object, unknown_ids: Counter[str] | None = None) -> int:
        """Returns the fingerprint of a user's id, which is read like a cell of the log."""
        chunk = column_of(ObjectTable([{"user": user}], "the request"), "user", self.description.notation)
        fingerprints = self.fingerprint_users(chunk.ids("user", is_user=True))
        if unknown_ids is not None:
            unknown_ids.update(count_unknown(self.description, self.known_ids, {"user": fingerprints}, {}))
        return int(fingerprints[0])

    def read_time(self, cell: Any, argument: str, method: str) -> int:
        """Reads a time as the log writes them, or else in any usual form. An error names the argument and method."""
        chunk = column_of(ObjectTable([{argument: cell}], method), argument, self.description.notation)
        try:
            times = chunk.times(argument)
        except InputError:
            times = chunk.times(argument, time_format="auto")
        return int(times.earliest[0])

    def respell(self, column: str, texts: pa.Array) -> pa.Array:
        """Returns a column's ids in the spelling of training, such as 0017 for 17. No id affects another."""
        known = self._respelled_columns.get(folded(column))
        return known.respell(texts) if known else texts

    def fingerprint_users(self, texts: pa.Array) -> UInt64[np.ndarray, " rows"]:
        """Returns the fingerprints that candidates and events with these users' ids get."""
        return ids.fingerprint(self.respell(str(self.description.user), texts))

    def make_cells(self, fitted: Fitted, fields: Sequence[Field], columns: Columns, pools: dict[str, Pool]) -> Cells:
        """Returns some fields' cells for the network that has `fitted`, from columns as a store holds them."""
        log = Log(self.description, impressions=columns, events={}, pools=pools)
        cells = {}
        for field in fields:
            stored = columns[find_column(log, field)]
            cells[field.name] = to_device_cells(log, fitted, field, stored, self.max_ids)
        return cells

    def make_blank_event(self, fitted: Fitted) -> Cells:
        """Returns the cells of the log's event 0, which is blank."""
        assert self.log is not None
        columns = {name: column[:1] for name, column in self.log.events.items()}
        event_fields = [field for field in fitted.fields if field.on_event]
        return self.make_cells(fitted, event_fields, columns, self.log.pools)

    def _read_event_tables(
        self,
        sources: dict[str, Source],
        row_reader: RowReader,
        pools: PoolWriter,
        latest: int | None,
        unknown_ids: Counter[str] | None,
    ) -> dict[str, Columns]:
        """Returns those of the tables `events` and `shown` that get rows, as a store holds them."""
        history = self.description.history
        if "impressions" in sources and not self.description.impression_rules:
            raise InputError(_NO_USE_FOR_IMPRESSIONS)
        chunks: dict[str, list[Columns]] = defaultdict(list)
        reader = EventReader(
            row_reader, pools, lambda table, chunk: chunks[table].append(chunk), self.known_ids, adds_ties=False
        )
        for name, source in sources.items():
            if name == "events" and history and history.events:
                reader.add_table(source)
            else:  # a model with no table of events takes impressions under either name
                reader.add_log(source)
        self._check_events(reader, latest)
        if unknown_ids is not None:
            unknown_ids.update(reader.unknown)

        tables = {}
        for table, parts in chunks.items():
            columns = parts[0]
            if len(parts) > 1:
                columns = {name: np.concatenate([part[name] for part in parts]) for name in columns}
            count = len(columns["time"])
            if not count:
                continue
            if count > 1 and table == "events":  # the hashes would be an eighth of an update with one event
                columns = add_tie_breaker(self.description, columns, pools)
            if self.description.clock:
                columns["time"] = self.description.clock.last_tick(columns["time"], columns["until"])
            order = np.lexsort([columns[name] for name in ("tie", "time", "user") if name in columns])
            tables[table] = {name: column[order] for name, column in columns.items()}
        return tables

    def _add_keys(self, events: Featurised, columns: Columns) -> Featurised:
        return events._replace(key=self._event_keys.of(self.description, columns))

    def _featurise(
        self, columns: Columns, pools: dict[str, Pool], unknown_ids: Counter[str] | None, are_events: bool
    ) -> Featurised:
        """Turns columns as a store holds them into the cells of each network."""
        if unknown_ids is not None:
            unknown_ids.update(count_unknown(self.description, self.known_ids, columns, pools))
        hour, weekday = hour_and_weekday(columns["time"], self.description.timezone)
        with_calendar = columns | {"hour": hour, "weekday": weekday}
        fields = self._make_network_cells(self.networks.ranker, with_calendar, pools, are_events)
        next_item_fields = self._make_network_cells(self.networks.next_item, with_calendar, pools, are_events)
        if are_events and self.description.history:
            next_item_fields |= make_past_item_cells(self.description, columns)
        if not are_events and self.item_count_settings:
            fields[COUNTED_IDS] = gather_ids(self.description, self.item_count_settings, columns)
        return Featurised(columns["user"], columns["time"], fields, next_item_fields)

    def _make_network_cells(
        self, fitted: Fitted | None, columns: Columns, pools: dict[str, Pool], are_events: bool
    ) -> Cells:
        if fitted is None:
            return {}
        fields = []
        for field in fitted.fields:
            is_on_this_side = field.on_event if are_events else field.on_candidate
            if is_on_this_side and field.name not in COMPUTED:
                fields.append(field)
        cells = self.make_cells(fitted, fields, columns, pools)
        for field in fields:
            # Counting costs time for each place, so spare the padding if no id is lost.
            if field.kind == "ids" and field.on_event:
                column = cells[field.name]
                usual_width = fitted.widths[field.name]
                if not column[:, usual_width:].any():
                    cells[field.name] = column[:, :usual_width]
        return cells

    def _make_event_sources(self, events: RawRows | None, impressions: RawRows | None) -> dict[str, Source]:
        """Returns those of the two that have rows. Each is read in the notation of its file in training."""
        history = self.description.history
        impression_file = self.description.impressions
        event_file = history.events if history and history.events else impression_file
        sources = {}
        for name, rows, file in [("events", events, event_file), ("impressions", impressions, impression_file)]:
            if rows is None:
                continue
            table = ObjectTable(rows, name)
            if table.length:
                sources[name] = Source(name, notation=file.notation, table=table)
        return sources

    def _check_events(self, reader: EventReader, latest: int | None) -> None:
        if reader.anonymous:
            user_column = self.description.user
            raise InputError(f"{reader.anonymous:,} events have no {user_column!r}. Fill it, or leave them out.")
        if latest is not None and reader.latest > latest:
            raise InputError(
                f"An event is dated {format_time(reader.latest, 'UTC')} UTC, which is in the future. Mend its time. "
                "To have `update` leave such events out, pass `before`."
            )

    def _make_row_reader(self, pools: PoolWriter, on_names: NameListener | None = None) -> RowReader:
        return RowReader(
            self.description, self.sides, pools, on_names, respell=lambda _, name, texts: self.respell(name, texts)
        )

    @functools.cached_property
    def _event_keys(self) -> EventKeys:
        return event_keys((self.description, self.sides))

    @functools.cached_property
    def _respelled_columns(self) -> KnownIds:
        """By folded name, the known ids of each column that is not under `exact_ids`."""
        sources = log_tables(self.description)
        columns = {}
        for name, known in with_side_keys(self.known_ids, self.description, self.sides).items():
            if not any(source.notation.has_exact_ids(name) for source in sources):
                columns[folded(name)] = known
        return columns
