"""The fields of records, and Arrow's many types as the few that the casts know."""

import uuid
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe import limits
from hetero_mmoe.tables.cells import convert

_SPARK_VECTOR = {
    "type": pa.int8(),
    "size": pa.int32(),
    "indices": pa.list_(pa.int32()),
    "values": pa.list_(pa.float64()),
}
_SIMPLE = frozenset(kind.id for kind in (pa.string(), pa.int64(), pa.float64()))
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def fields(kind: pa.DataType) -> Iterator[tuple[str, ...]]:
    """The path to each value inside a record or a list of records. Any other type has one, which is empty."""
    if is_list(kind):
        yield from fields(kind.value_type)
    elif pa.types.is_struct(kind) and kind.num_fields and set(kind.names) != set(_SPARK_VECTOR):
        yield from ((own.name, *rest) for own in kind for rest in fields(own.type))
    else:
        yield ()


def field(column: pa.Array, path: Sequence[str]) -> pa.Array:
    if path and is_list(column.type):
        return _lists(pc.list_value_length(column).fill_null(0), field(column.flatten(), path), column.is_null())
    return field(pc.struct_field(column, [path[0]]), path[1:]) if path else column


def _lists(lengths: pa.Array | np.ndarray, items: pa.Array, is_null: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.r_[0, np.cumsum(lengths)], items, mask=is_null)


def simplified(column: pa.Array) -> pa.Array:
    """Returns the column with UUIDs and other bytes as text, and tensors and Spark's vectors as lists."""
    kind = column.type
    if kind.id in _SIMPLE:
        return column
    if isinstance(kind, pa.BaseExtensionType):
        return simplified(column.storage)
    if pa.types.is_dictionary(kind):
        names = column.dictionary
        if pa.types.is_nested(names.type) or isinstance(names.type, pa.ExtensionType):  # pandas' intervals
            names = pa.array(map(str, names.to_pylist()), pa.string())
        return pa.DictionaryArray.from_arrays(column.indices, simplified(names))
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        coded = column.cast(pa.large_binary()).dictionary_encode()
        return pa.array(map(_bytes_as_text, coded.dictionary.to_pylist()), pa.large_string()).take(coded.indices)
    if pa.types.is_struct(kind) and set(kind.names) == set(_SPARK_VECTOR):
        return _from_spark_vectors(column)
    if pa.types.is_null(kind):
        return pa.nulls(len(column), pa.string())
    wider = {pa.string_view(): pa.large_string(), pa.float16(): pa.float32()}
    return column.cast(wider[kind]) if kind in wider else column


def _bytes_as_text(cell: bytes) -> str:
    """Impala stores text as bytes. Those that are no text are spelled as a UUID, or else in hexadecimal."""
    text = cell.decode(errors="surrogateescape")
    if "".join(text.split()).isprintable():
        return text
    return str(uuid.UUID(bytes=cell)) if len(cell) == 16 else cell.hex()


def _from_spark_vectors(column: pa.Array) -> pa.Array:
    parts = (convert(pc.struct_field(column, x), kind, "is not a vector.") for x, kind in _SPARK_VECTOR.items())
    _, size, indices, values = parts  # only a sparse one has a size and indices
    sizes = np.minimum(pc.coalesce(size, pc.list_value_length(values), 0).to_numpy(), limits.VECTOR_WIDTH + 1)
    rows, items = pc.list_parent_indices(values).to_numpy(), np.zeros(sizes.sum())
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    places[size.is_valid().to_numpy(zero_copy_only=False)[rows]] = indices.flatten()
    items[(np.cumsum(sizes) - sizes)[rows] + np.minimum(places, sizes[rows] - 1)] = values.flatten()
    return _lists(sizes, pa.array(items), column.is_null())
