"""Raw rows to stored columns. Training and prediction both go through here, and nothing here is fitted."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Arrays, Columns, Pool, PoolWriter
from hetero_mmoe.data.description import Description
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tables import cells, reader, times
from hetero_mmoe.tables.reader import Chunk, Source
from hetero_mmoe.tables.rewriter import Kind

POOLED = {"ids": np.uint64, "vector": np.float32}
_BLANK = {"id": np.uint64(ids.MISSING), "number": np.float64("nan"), "ids": np.int64(0), "vector": np.int64(0)}


def blank(kind: str, rows: int) -> np.ndarray:
    return np.full(rows, _BLANK[kind])


def key_slot(table: int) -> str:
    """Where one side table keeps the key of a later one."""
    return f"key{table}"


def pool_writer(description: Description, folder: Arrays, earlier: dict[str, Pool]) -> PoolWriter:
    dtypes = {description.slot(name): POOLED[kind] for name, kind in description.kinds.items() if kind in POOLED}
    return PoolWriter(folder, dtypes, earlier)


class Encoder:
    """Casts a row's own columns, and takes the ones that it lacks from the side tables.

    `unmatched` counts the rows whose key a side table does not have. `on_names` is given the
    fingerprints and the text of the ids that events can hold.
    """

    def __init__(
        self,
        description: Description,
        sides: Sequence[Columns],
        pools: PoolWriter,
        on_names: Callable[[UInt64[np.ndarray, " ids"], pa.Array], object] | None = None,
    ) -> None:
        self.description, self.sides, self._pools, self._on_names = description, sides, pools, on_names
        self.unmatched: Counter[int] = Counter()
        self.met_decimal_commas = False
        self._keyed: Chunk | None = None
        self._keys: Columns = {}

    def read(
        self, source: Source, fields: Sequence[str], required: Sequence[str | None], optional: Sequence[str] = ()
    ) -> Iterator[tuple[Chunk, Columns]]:
        """Yields each chunk with its user, time and `fields`. Those that are `optional` may be absent."""
        description = self.description
        always = [description.time, description.user if description.history else None, *required]
        wanted = [*fields, *optional, *(table.key for table in description.tables), description.user]
        for chunk in self.chunks(source, [name for name in always if name], [name for name in wanted if name]):
            columns = self._who_and_when(chunk)
            joined = _Join(self, chunk)
            for name in [*fields, *optional]:
                column = joined.completed(self.field(chunk, name) if name in chunk else None, description.slot(name))
                if column is None and name not in optional:
                    raise self._absent(source, chunk, name)
                columns[description.slot(name)] = (
                    blank(description.kinds[name], len(chunk)) if column is None else column
                )
            yield chunk, columns

    def chunks(self, source: Source, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
        """With their numbers and times in plain notation."""
        description, labels = self.description, self.description.labels
        numbers = [name for name, kind in description.kinds.items() if kind == "number"]
        numbers += [label.column for label in labels if label.at_least is not None]
        numbers += filter(None, [description.weight, *(label.truth for label in labels)])
        kinds: dict[str, Kind] = dict.fromkeys(numbers, "number")
        if description.time and not description.time_format:
            kinds[description.time] = "time"
        for chunk in reader.read(source, required, optional):
            yield chunk.plain(kinds, description.notation)
            self.met_decimal_commas |= chunk.rewriter.met_decimal_commas

    def _who_and_when(self, chunk: Chunk) -> Columns:
        description = self.description
        user, time = blank("id", len(chunk)), np.zeros(len(chunk), np.int64)
        if description.user and description.user in chunk:
            user = self.key(chunk, description.user)
        if description.time:
            time = chunk.cast(description.time, times.as_time, description.timezone, description.time_format)
        return {"user": user, "time": time}

    def key(self, chunk: Chunk, column: str) -> UInt64[np.ndarray, " rows"]:
        """One column may be the user, a field and a side table's key, so those of the latest chunk are kept."""
        if chunk is not self._keyed:
            self._keyed, self._keys = chunk, {}
        if column not in self._keys:
            self._keys[column] = ids.fingerprint(chunk.cast(column, cells.as_id))
        return self._keys[column]

    def named(self, texts: pa.Array) -> UInt64[np.ndarray, " rows"]:
        if self._on_names:
            distinct = texts.unique().drop_null()
            self._on_names(ids.fingerprint(distinct), distinct)
        return ids.fingerprint(texts)

    def field(self, chunk: Chunk, name: str) -> np.ndarray:
        """One of the chunk's own columns, as it is stored."""
        history, slot = self.description.history, self.description.slot(name)
        on_events = history is not None and (name in history.features or name in history.outcomes)
        is_named = on_events and self._on_names is not None
        match self.description.kinds[name]:
            case "id":
                return self.named(chunk.cast(name, cells.as_id)) if is_named else self.key(chunk, name)
            case "number":
                return chunk.cast(name, cells.as_number)
            case "ids":
                texts, counts = chunk.cast(name, cells.as_ids)
                return self._pools.add(slot, self.named(texts) if is_named else ids.fingerprint(texts), counts)
        values, counts = chunk.cast(name, cells.as_vector)
        width = self._pools.longest[slot] or counts[(counts > 0).argmax()]
        if len(odd := np.flatnonzero((counts != width) & (counts > 0))):
            raise chunk.refuse(name, odd[0], f"has {counts[odd[0]]} numbers, and the vectors before it have {width}.")
        return self._pools.add(slot, values, counts)

    def _absent(self, source: Source, chunk: Chunk, name: str) -> InputError:
        for table, side in zip(self.description.tables, self.sides, strict=True):
            if self.description.slot(name) in side:
                return InputError(
                    f"{chunk.origin} has no column {table.key!r}, which is needed to look up {name!r}. "
                    f"{suggest(table.key, reader.header(source))}"
                )
        elsewhere = ", and no side table has it" if self.sides else ""
        return InputError(f"{chunk.origin} has no column {name!r}{elsewhere}. {suggest(name, reader.header(source))}")


class _Join:
    """Left-joins one chunk to the side tables, each at most once and only when a column is asked for."""

    def __init__(self, encoder: Encoder, chunk: Chunk) -> None:
        self._encoder, self._chunk = encoder, chunk
        self._found: dict[int, tuple[np.ndarray, np.ndarray] | None] = {}

    def completed(self, own: np.ndarray | None, slot: str) -> np.ndarray | None:
        """The chunk's own column, with the side tables' cells wherever it has none."""
        if own is None:
            return self.column(slot)
        missing = np.isnan(own) if own.dtype.kind == "f" else own == 0
        joined = self.column(slot) if missing.any() else None
        return own if joined is None else np.where(missing, joined, own)

    def column(self, slot: str) -> np.ndarray | None:
        for table, side in enumerate(self._encoder.sides):
            if slot in side and (found := self._find(table)):
                rows, matched = found
                return np.where(matched, side[slot][rows], np.nan if side[slot].dtype.kind == "f" else 0)
        return None

    def _find(self, table: int) -> tuple[np.ndarray, np.ndarray] | None:
        if table not in self._found:
            name = self._encoder.description.tables[table].key
            keys = self._encoder.key(self._chunk, name) if name in self._chunk else self.column(key_slot(table))
            self._found[table] = None
            if keys is not None:
                known = self._encoder.sides[table]["key"]
                rows = np.minimum(np.searchsorted(known, keys), len(known) - 1)
                self._found[table] = rows, (matched := known[rows] == keys)
                self._encoder.unmatched[table] += int((~matched).sum())
        return self._found[table]
