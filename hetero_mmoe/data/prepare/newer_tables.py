"""Newer copies of a trained model's side tables, read and checked as the first ones were."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import ArraysInMemory, Columns, Pool
from hetero_mmoe.data.catalogue import Tables
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.known_ids import KnownIds, id_columns, with_side_keys
from hetero_mmoe.data.prepare.rows import RowReader, pool_writer
from hetero_mmoe.data.prepare.sides import check_period, later_keys, write_side
from hetero_mmoe.data.prepare.staging import staging
from hetero_mmoe.data.prepare.table_ids import AS_A_FLAG, Respeller, match_tables
from hetero_mmoe.data.prepare.table_losses import count_contents, describe_emptied_columns
from hetero_mmoe.data.vector_models import check_same_text_model
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.storage import files
from hetero_mmoe.tables.frames import FrameTable, locate
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader

TableFiles = Mapping[str, str | os.PathLike[str] | FrameTable]
"""By the name of a table's file in the description, with or without its ending, or by its key column."""
_Ids = UInt64[np.ndarray, " items"]


class NewerTables(NamedTuple):
    sides: list[Columns]
    pools: dict[str, Pool]  # they go on from the model's
    listed: list[pa.Array]  # the items that the newer tables list
    gone: _Ids  # those that only the earlier copies do
    notices: list[str]

    def catalogue(self, items: _Ids, names: pa.Array) -> tuple[_Ids, pa.Array]:
        """Returns a sorted catalogue and its items' names, with the new items and without those that are gone."""
        names = pa.concat_arrays([own.cast(pa.large_string()) for own in (names, *self.listed)])
        items, first = np.unique(np.concatenate([items, *map(ids.fingerprint, self.listed)]), return_index=True)
        stays = ~np.isin(items, self.gone)
        return items[stays], names.take(first[stays])


def check_table_files(tables: object) -> TableFiles:
    """Returns what a caller gave as `tables`, with each name as text."""
    if tables is None:
        return {}
    if not isinstance(tables, Mapping):
        raise InputError(
            f"`tables` cannot be a {type(tables).__name__}. Give each side table under its key column or its file's "
            'name, such as tables={"store_id": stores}.'
        )
    return {str(name): table for name, table in tables.items()}


def newer_tables(
    model: Tables, newer: TableFiles, notation: Notation | None = None, known: KnownIds | None = None
) -> NewerTables:
    """Their ids are matched to the `known` ones, and to the keys of the model's copies."""
    tables, sides, numbers = list(model.description.tables), list(model.sides), {}
    for name, given in newer.items():
        numbers[number := table_number(model.description, name)] = name
        source = tables[number].source.at(locate(given, f"tables[{name!r}]"))
        source = dataclasses.replace(source, notation=(notation or Notation()).over(source.notation))
        tables[number] = dataclasses.replace(tables[number], source=source)
    if len(numbers) < len(newer):
        raise InputError("A side table is given twice. Give each once.")
    if not numbers:
        return NewerTables(sides, model.pools, [], np.zeros(0, np.uint64), [])

    description, folder = dataclasses.replace(model.description, tables=tuple(tables)), ArraysInMemory()
    pools = pool_writer(description, folder, model.pools)
    sources = {tables[number].source: list(id_columns(description)) for number in numbers}
    overrule = AS_A_FLAG if notation else "train with `exact_ids: [{}]` in the description"
    renames, notices = match_tables(
        description, sources, with_side_keys(known or {}, description, model.sides), overrule
    )
    row_reader = RowReader(description, [], pools, respell=Respeller(renames))
    listed = []
    gone = [np.zeros(0, np.uint64)]
    with files.scratch() as scratch, staging(scratch) as database:
        for number, name in numbers.items():
            table, old, reader = tables[number], sides[number], Reader(tables[number].source)
            fields = [field for field in description.kinds if description.slot(field) in old]
            wanted = [*fields, *(key for slot, key in later_keys(description, number).items() if slot in old)]
            if absent := [column for column in wanted if not reader.present([column])]:
                raise reader.lacks(absent[0], f", which the model's copy of {name} has")
            sides[number] = write_side(row_reader, reader, database, folder, number, fields)
            check_same_text_model(description, table.source.path, old, sides[number], pools.pools())
            if description.clock:
                check_period(table, sides[number], description.clock.first)
            before = count_contents(description, number, old)
            now = count_contents(description, number, sides[number])
            lost = np.setdiff1d(before.keys, now.keys, assume_unique=True)
            added = np.count_nonzero(~np.isin(now.keys, before.keys))
            if before.rows:
                notices.append(
                    f"The newer {name} has {len(now.keys):,} keys: {added:,} are new, and {len(lost):,} are gone."
                )
            else:  # an export has no rows of a table of users
                notices.append(f"The table {name} has {len(now.keys):,} keys.")
            notices += [f"The newer {name} {loss}. Is it whole?" for loss in describe_emptied_columns(before, now)]
            if description.lists_items(table):
                listed += [row_reader.id_texts(chunk, table.key[0]) for chunk in reader.read(table.key)]
                gone.append(lost)
    return NewerTables(sides, pools.pools(), listed, np.concatenate(gone), notices)


def table_number(description: Description, name: str) -> int:
    files_named = [Path(table.source.path.rstrip("*")).name for table in description.tables]
    stems = [file.partition(".")[0] for file in files_named]
    keys = [table.key[0] if len(table.key) == 1 else "" for table in description.tables]
    for names in (files_named, stems, keys):
        if len(found := [i for i, own in enumerate(names) if folded(own) == folded(name)]) == 1:
            return found[0]
    if name.isdecimal() and 0 < int(name) <= len(stems):
        return int(name) - 1
    if folded(name) in map(folded, [*stems, *keys]):
        raise InputError(f"Several side tables are called {name!r}. Give its position under `tables`, from 1.")
    choices = dict.fromkeys(filter(None, (*stems, *keys)))
    raise InputError(f"The model has no side table {name!r}. {suggest(name, choices)}")
