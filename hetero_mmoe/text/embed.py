"""Copies a table with one more column: the vectors of its text. Those of distinct texts wait on disk, not in memory."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import UInt64
from rich.console import Console
from rich.progress import Progress

from hetero_mmoe.data import ids
from hetero_mmoe.data.vector_models import EMBED_SUFFIX
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.table_writer import check_name, table_writer
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader, Source
from hetero_mmoe.text import earlier_output
from hetero_mmoe.text.encoder import SentenceEncoder
from hetero_mmoe.text.legibility import are_confused

_ROWS_AT_A_TIME = 4096
_TEXTS_COMPARED = 8
_MOST_UNREAD = 0.1  # of the distinct texts
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Embedded(NamedTuple):
    column: str
    rows: int
    empty: int


def embed(
    table: str, columns: Sequence[str], output: Path, model: str, notation: Notation, notify: Callable[[str], object]
) -> Embedded:
    """The text of several `columns` is joined, as sentences."""
    check_name(output)
    outputs.check_not_input(output, table)
    reader = Reader(Source(str(files.expand_path(table)), notation=notation, expected=tuple(columns)))
    name = "_".join(columns) + EMBED_SUFFIX
    if reader.present([name]):
        raise InputError(f"{table} has a column {name!r} already. Rename or remove it.")
    outputs.check_table(output, [*reader.columns, name])
    record = earlier_output.read_record(output)
    schema, distinct = _surveyed(reader, columns)
    encoder = SentenceEncoder(model)
    _check_legible(reader, columns, encoder, len(distinct) - 1, notify)
    is_compared = earlier_output.has_content(output) and _compare_with_earlier(output, columns, name, encoder, record)
    schema = earlier_output.with_record(schema.append(pa.field(name, pa.list_(pa.float32()))), encoder.identity)
    notify(f"The model is {earlier_output.describe(encoder.identity)}.")
    if is_compared and record and record != encoder.identity:
        notify(f"It gives the same vectors as {earlier_output.describe(record)}, which made {output} last time.")
    notify(f"Encoding {len(distinct) - 1:,} distinct texts into {encoder.width} numbers each. {encoder.summary}")

    rows, empty, is_done = 0, 0, distinct == ids.MISSING
    progress = Progress(console=Console(stderr=True))
    with files.scratch() as scratch, table_writer(output, schema, notify) as write, progress:
        vectors = np.memmap(scratch / "vectors", np.float32, "w+", shape=(len(distinct), encoder.width))
        task = progress.add_task("Texts", total=len(distinct) - 1)
        for own, texts in _parts(reader, columns):
            numbers, first = np.unique(at := ids.positions(distinct, ids.fingerprint(texts)), return_index=True)
            if numbers[0] < 0:
                raise InputError(f"{table} changed while it was being read. Try again once it is written.")
            new = ~is_done[numbers]
            vectors[numbers[new]], is_done[numbers] = encoder(texts.take(first[new]).to_pylist()), True
            offsets = np.r_[0, (at > 0).cumsum() * encoder.width].astype(np.int32)
            column = pa.ListArray.from_arrays(offsets, vectors[at[at > 0]].ravel(), mask=texts.is_null())
            write(pa.record_batch([*own, column], names=schema.names).cast(schema))
            rows, empty = rows + len(texts), empty + texts.null_count
            progress.advance(task, int(new.sum()))
    earlier_output.write_record_beside(output, encoder.identity)
    return Embedded(name, rows, empty)


def _check_legible(
    reader: Reader, columns: Sequence[str], encoder: SentenceEncoder, distinct: int, notify: Callable[[str], object]
) -> None:
    """Texts that the model cannot read all get much the same vector. A few of them are counted, and more refused."""
    unread = _find_unread(reader, columns, encoder)
    count = len(unread)
    if not count:
        return
    examples = (texts.filter(np.isin(ids.fingerprint(texts), unread)) for texts in _distinct_texts(reader, columns))
    example = next(filter(len, examples))[0].as_py()[:40]
    model = encoder.identity["model"]
    finding = f"{model} cannot read enough of the letters in {count:,} of the {distinct:,} texts, such as {example!r}"
    advice = f"Pass --model={_MULTILINGUAL}, which reads about 50 languages."
    if model == _MULTILINGUAL:
        advice = "Pass a --model that was trained on their language."
    if count > _MOST_UNREAD * distinct:
        raise InputError(f"{finding}, so their vectors would not tell what they mean. {advice}")
    notify(f"{finding}, so their vectors say little. {advice}")


def _find_unread(reader: Reader, columns: Sequence[str], encoder: SentenceEncoder) -> UInt64[np.ndarray, " texts"]:
    """Returns the fingerprints of the texts that are half unread, or that differ from another only in what is."""
    unread = []
    with_unknown_tokens = []
    readings = []
    for texts in _distinct_texts(reader, columns):
        fingerprints = ids.fingerprint(texts)
        unread.append(fingerprints[encoder.is_unread(texts.to_pylist())])
        hashes = encoder.hash_readings(texts.to_pylist())
        has_unknown_token = hashes.any(axis=1)
        with_unknown_tokens.append(fingerprints[has_unknown_token])
        readings.append(hashes[has_unknown_token])
    confused = np.concatenate(with_unknown_tokens)[are_confused(np.concatenate(readings))]
    return np.union1d(np.concatenate(unread), confused)


def _distinct_texts(reader: Reader, columns: Sequence[str]) -> Iterator[pa.Array]:
    """A text may come again in a later part."""
    for chunk in reader.read(columns):
        texts = _joined(chunk, columns).drop_null().unique()
        for start in range(0, len(texts), _ROWS_AT_A_TIME):
            yield texts[start : start + _ROWS_AT_A_TIME]


def _compare_with_earlier(
    output: Path, columns: Sequence[str], name: str, encoder: SentenceEncoder, record: earlier_output.Identity | None
) -> bool:
    """Encodes the first texts of the earlier output again. Returns whether it had any."""
    for chunk in Reader(Source(str(output), expected=(*columns, name))).read([*columns, name]):
        texts = _joined(chunk, columns)
        values, lengths, *_ = chunk.vectors(name)
        # In CSV, a text that looks like a formula has got an apostrophe since it was encoded.
        is_intact = pc.invert(pc.match_substring_regex(texts, r"(^|\. )'")).fill_null(False)
        rows = np.flatnonzero(is_intact.to_numpy(zero_copy_only=False) & (lengths > 0))[:_TEXTS_COMPARED]
        if len(rows):
            stored = values.reshape(-1, lengths.max())[np.cumsum(lengths > 0)[rows] - 1]
            earlier_output.check_same_vectors(output, record, stored, encoder(texts.take(rows).to_pylist()))
            return True
    return False


def _surveyed(reader: Reader, columns: Sequence[str]) -> tuple[pa.Schema, UInt64[np.ndarray, " texts"]]:
    """Returns the table's types, and the sorted fingerprints of its texts. That of no text is the first."""
    types, seen = [set[pa.DataType]() for _ in reader.columns], [np.array([ids.MISSING], np.uint64)]
    for own, texts in _parts(reader, columns):
        seen.append(np.unique(ids.fingerprint(texts)))
        for found, column in zip(types, own, strict=True):
            found |= {column.type} if column.null_count < len(column) else set()
    if len(distinct := np.unique(np.concatenate(seen))) == 1:
        raise InputError(f"{reader.source.path} has no text in {columns[0]!r}.")
    shared = (found.pop() if len(found) == 1 else pa.string() for found in types)
    return pa.schema(zip(reader.columns, shared, strict=True)), distinct


def _parts(reader: Reader, columns: Sequence[str]) -> Iterator[tuple[list[pa.Array], pa.Array]]:
    """Yields all the cells of some rows, and those rows' texts."""
    for chunk in reader.read(columns, reader.columns):
        texts = _joined(chunk, columns)
        for start in range(0, len(chunk), _ROWS_AT_A_TIME):
            part = slice(start, start + _ROWS_AT_A_TIME)
            own = [chunk.cells[name][part] for name in reader.columns]
            yield [x if x.null_count < len(x) else pa.nulls(len(x)) for x in own], texts[part]


def _joined(chunk: Chunk, columns: Sequence[str]) -> pa.Array:
    texts, *others = (chunk.texts(name).cast(pa.string()) for name in columns)
    for other in others:
        texts = pc.coalesce(pc.binary_join_element_wise(texts, other, ". "), texts, other)
    return texts
