"""The items most like each of many items, as a table."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe.data.prepare.newer_tables import TableFiles
from hetero_mmoe.next_item.top_items import ItemFilter, ItemNumbers, check_k
from hetero_mmoe.serving.loading import open_server
from hetero_mmoe.serving.recommender.item_tables import ItemTableReader, check_output, locate_file
from hetero_mmoe.serving.server import Server
from hetero_mmoe.storage.table_writer import table_writer
from hetero_mmoe.tables.frames import Location
from hetero_mmoe.tables.notation import Notation

SCHEMA = pa.schema({"item": pa.string(), "rank": pa.int64(), "similar_item": pa.string(), "score": pa.float32()})
_MOST_COSINES = 2**24  # at once


class Neighbours(NamedTuple):
    items: int  # how many were asked about, and can have neighbours
    batches: Iterator[pa.RecordBatch]  # of `SCHEMA`. They are computed as they are read


def write_similar(
    path: Path,
    output: Path,
    k: int,
    items: str | None,
    among: str | None,
    exclude: str | None,
    tables: TableFiles,
    notation: Notation,
    notify: Callable[[str], object],
) -> int:
    """Writes what `find_similar` gives for some files, and returns for how many items."""
    check_output(output, SCHEMA, [items, among, exclude, *tables.values()])
    item_files = locate_file(items, "items"), locate_file(among, "among"), locate_file(exclude, "exclude")
    neighbours = find_similar(path, k, *item_files, tables, notation, notify)
    with table_writer(output, SCHEMA, notify) as write:
        for batch in neighbours.batches:
            write(batch)
    return neighbours.items


def find_similar(
    path: Path,
    k: int,
    items: Location | None,
    among: Location | None,
    exclude: Location | None,
    tables: TableFiles | None,
    notation: Notation,
    notify: Callable[[str], object],
) -> Neighbours:
    """Gives the `k` nearest items for each of the table `items`, by default for the whole catalogue.

    `path` is a workdir or an export, and `tables` are newer copies of its side tables.
    """
    check_k(k)
    server = open_server(path, tables, notify, notation)
    catalogue = server.get_catalogue()
    reader = ItemTableReader(server.featuriser, server.featuriser.known_ids, catalogue.items.ids, notation, notify)
    if items is None:
        queries = pc.sort_indices(catalogue.names).to_numpy().astype(np.int64)
    else:
        rows = reader.read_rows(items)
        queries = pa.array(rows[rows >= 0]).unique().to_numpy()  # in the table's order
    item_filter = ItemFilter(reader.read_items(among), reader.read_items(exclude))

    is_blank = server.similar_items.is_blank[queries]
    queries = queries[~is_blank]
    if is_blank.any():
        notify(f"{is_blank.sum():,} items get no rows, since they have no event in training and no attribute.")
    is_known = catalogue.items.is_known
    if is_known is not None and not is_known[queries].all():
        notify(f"{(~is_known[queries]).sum():,} items have no event in training, and are compared by their attributes.")
    return Neighbours(len(queries), _tabulate_neighbours(server, queries, k, item_filter))


def _tabulate_neighbours(
    server: Server, queries: ItemNumbers, k: int, item_filter: ItemFilter
) -> Iterator[pa.RecordBatch]:
    names = server.get_catalogue().names.cast(pa.string())
    size = max(_MOST_COSINES // len(names), 1)
    for start in range(0, len(queries), size):
        group = queries[start : start + size]
        top = server.similar_items.find(group, k, item_filter)
        yield pa.record_batch([names.take(group[top.query]), top.rank, names.take(top.item), top.score], SCHEMA)
