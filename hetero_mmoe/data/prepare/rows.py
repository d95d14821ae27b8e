"""Raw rows to stored columns. Training and prediction both go through here, and nothing here is fitted."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Arrays, Columns, Pool, PoolWriter
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.prepare.join import Join, Keys
from hetero_mmoe.data.prepare.row_hashes import hash_content, hash_ordered_lists
from hetero_mmoe.data.prepare.time_reader import TimeReader
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.reader import Reader, Source, open_reader
from hetero_mmoe.tables.times import Times

POOLED = {"ids": np.uint64, "vector": np.float32}
_BLANK = {"id": np.uint64(ids.MISSING), "number": np.float64("nan"), "ids": np.int64(0), "vector": np.int64(0)}


def blank(kind: str, rows: int) -> np.ndarray:
    return np.full(rows, _BLANK[kind])


def pool_writer(description: Description, folder: Arrays, earlier: dict[str, Pool]) -> PoolWriter:
    dtypes = {description.slot(name): POOLED[kind] for name, kind in description.kinds.items() if kind in POOLED}
    return PoolWriter(folder, dtypes, earlier)


class RowReader:
    """Casts a row's own columns, and takes the ones that it lacks from the side tables.

    `unmatched` counts the rows that find nothing in a side table, and `times` keeps what the times showed.
    `on_names` is given the fingerprints and the text of the ids that events can hold.
    With a `share` (i, n), it reads the i-th of n runs of each table's files. `opened` has readers that were made
    beforehand, since making one opens every file. `respell` gives a column's ids the spelling of training.
    `drops` says which of a chunk's rows to leave out.
    """

    def __init__(
        self,
        description: Description,
        sides: Sequence[Columns],
        pools: PoolWriter,
        on_names: Callable[[UInt64[np.ndarray, " ids"], pa.Array], object] | None = None,
        share: tuple[int, int] = (0, 1),
        opened: Mapping[Source, Reader] | None = None,
        respell: Callable[[Chunk, str, pa.Array], pa.Array] = lambda chunk, column, texts: texts,
        drops: Callable[["RowReader", Source, Chunk], Bool[np.ndarray, " rows"]] | None = None,
    ) -> None:
        self.description, self.sides, self._pools, self._on_names = description, sides, pools, on_names
        self._share, self._opened = share, opened or {}
        self.respell = respell
        self._drops = drops
        self.unmatched: Counter[int] = Counter()
        self.met_decimal_commas = False
        self.units: dict[tuple[str, str], set[str]] = {}  # by table and column
        self.times = TimeReader(description)
        self._keyed: Chunk | None = None
        self._texts: dict[str, pa.Array] = {}
        self._keys: Columns = {}

    def read(
        self, reader: Reader, fields: Sequence[str], required: Sequence[str | None], optional: Sequence[str] = ()
    ) -> Iterator[tuple[Chunk, Columns, Times]]:
        """Yields each chunk, its columns of user, time and `fields`, and its times. `optional` fields may be absent."""
        description = self.description
        optional = [*optional, *(name for name in fields if name in description.left_out)]
        fields = [name for name in fields if name not in description.left_out]
        always = [description.time, description.user if description.history else None, *required]
        wanted = [*fields, *optional, *(name for table in description.tables for name in table.key), description.user]
        for chunk in self.chunks(reader, [name for name in always if name], [name for name in wanted if name]):
            columns, times = self._fields(reader, chunk, fields, optional)
            yield chunk, columns, times

    def reader(self, source: Source) -> Reader:
        return (self._opened.get(source) if self._opened else None) or open_reader(source)

    def chunks(self, reader: Reader, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
        description, labels = self.description, self.description.labels
        numbers = [name for name, kind in description.kinds.items() if kind == "number"]
        numbers += [
            x.column
            for x, task in zip(labels, description.tasks, strict=True)
            if x.at_least is not None or not task.is_binary
        ]
        numbers += filter(None, [description.time, description.weight, *(label.truth for label in labels)])
        self.times.start_table(reader)
        share, shares = self._share
        files = range(len(reader.parts))
        for file in files if shares == 1 else np.array_split(files, shares)[share].tolist():
            for chunk in reader.read(required, optional, numbers, only=file):
                is_dropped = self._drops(self, reader.source, chunk) if self._drops else None
                if is_dropped is None or not is_dropped.any():
                    yield chunk
                elif not is_dropped.all():
                    yield chunk.where(~is_dropped)
                self.met_decimal_commas |= chunk.survey.met_decimal_commas
                self.units |= {(reader.source.path, name): own for name, own in chunk.survey.units.items()}

    def _fields(
        self, reader: Reader, chunk: Chunk, fields: Sequence[str], optional: Sequence[str]
    ) -> tuple[Columns, Times]:
        description = self.description

        def own_key(name: str | None) -> Keys | None:
            return self.key(chunk, name) if name and name in chunk else None

        times = self.times.read(chunk, description.time) if description.time else Times.missing(len(chunk))
        user = own_key(description.user)
        columns = {"user": blank("id", len(chunk)) if user is None else user, "time": times.earliest}
        join = Join(description.tables, self.sides, own_key, times.earliest, self.unmatched)
        for name in [*fields, *optional]:
            slot = description.slot(name)
            column = join.completed(*self.field(chunk, name), slot) if name in chunk else join.column(slot)
            if column is None and name not in optional:
                raise self._absent(reader, join, name)
            columns[slot] = blank(description.kinds[name], len(chunk)) if column is None else column
        return columns, times

    def id_texts(self, chunk: Chunk, column: str) -> pa.Array:
        """Returns a column's ids as they are stored.

        They are kept for the chunk, as a column may be the user, a field and a key.
        """
        if chunk is not self._keyed:
            self._keyed = chunk
            self._texts = {}
            self._keys = {}
        if column not in self._texts:
            self._texts[column] = self.respell(chunk, column, chunk.ids(column, column == self.description.user))
        return self._texts[column]

    def key(self, chunk: Chunk, column: str) -> UInt64[np.ndarray, " rows"]:
        """Returns the fingerprints of `id_texts`."""
        texts = self.id_texts(chunk, column)
        if column not in self._keys:
            self._keys[column] = ids.fingerprint(texts)
        return self._keys[column]

    def named(self, texts: pa.Array) -> UInt64[np.ndarray, " rows"]:
        """Returns the fingerprints of ids, and passes the distinct ones to `on_names`."""
        if not self._on_names:
            return ids.fingerprint(texts)
        coded = texts.dictionary_encode()
        distinct = ids.fingerprint(coded.dictionary)
        self._on_names(distinct, coded.dictionary)
        return ids.decode(coded, distinct)

    def field(self, chunk: Chunk, name: str) -> tuple[np.ndarray, Bool[np.ndarray, " rows"]]:
        """Returns one of the chunk's columns as it is stored, and where it has a value. An empty list counts as one."""
        slot = self.description.slot(name)
        is_named = self._on_names is not None and self.description.may_be_on_events(name)
        match self.description.kinds[name]:
            case "id":
                keys = self.named(self.id_texts(chunk, name)) if is_named else self.key(chunk, name)
                return keys, keys != ids.MISSING
            case "number":
                return (numbers := chunk.numbers(name)), ~np.isnan(numbers)
            case "ids":
                texts, counts, is_given = chunk.id_lists(name)
                texts = self.respell(chunk, name, texts)
                return self._pools.add(
                    slot, self.named(texts) if is_named else ids.fingerprint(texts), counts
                ), is_given
        values, counts, _ = chunk.vectors(name)
        width = self._pools.longest[slot] or counts[(counts > 0).argmax()]
        if len(odd := np.flatnonzero((counts != width) & (counts > 0))):
            raise chunk.refuse(name, odd[0], f"has {counts[odd[0]]} numbers, and the vectors before it have {width}.")
        return self._pools.add(slot, values, counts), counts > 0

    def hash_content(self, columns: Columns, fields: Iterable[str]) -> UInt64[np.ndarray, " rows"]:
        """Returns one hash for the rows that have the same user, time, fields and `history.lists`."""
        slots = [*map(self.description.slot, fields), *(["listed"] if self.description.lists else [])]
        return hash_content(columns, slots, self._pools.pools(), hash_ordered_lists)

    def _absent(self, reader: Reader, join: Join, name: str) -> InputError:
        for number, (table, side) in enumerate(zip(self.description.tables, self.sides, strict=True)):
            if self.description.slot(name) in side:
                lacking = next(key for part, key in enumerate(table.key) if join.key(number, part) is None)
                return reader.lacks(lacking, f", which is needed to look up {name!r}")
        return reader.lacks(name, ", and no side table has it" if self.sides else "")
