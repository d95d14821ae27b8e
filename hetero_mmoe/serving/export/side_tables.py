"""The side tables of an export. Nobody can be erased from its copies, so those that describe users get no rows."""

import re
from collections.abc import Iterator
from pathlib import Path

from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.personal import personal_columns, personal_tables
from hetero_mmoe.data.prepare.rows import pool_writer
from hetero_mmoe.data.store import Store
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.tables.header import folded


def write_side_tables(featuriser: Featuriser, folder: ArrayFolder) -> None:
    """The log's pools also hold its events' lists and vectors, so only the cells of these tables are copied."""
    assert isinstance(featuriser.log, Store)
    personal = personal_tables(featuriser.log)
    exported_pools = pool_writer(featuriser.description, folder, {})
    for number, side in enumerate(featuriser.sides):
        if number in personal:
            columns = {slot: column[:0] for slot, column in side.items()}
        else:
            columns = dict(side)
            for slot, pool in featuriser.pools.items():
                if slot in side:
                    columns[slot] = exported_pools.copy(slot, pool, side[slot])
        folder.append(f"side{number}", columns)


def describe_personal_data(featuriser: Featuriser) -> Iterator[str]:
    """Yields lines that say which tables an export holds, and what its weights have learned of single users."""
    assert isinstance(featuriser.log, Store)
    description = featuriser.description
    personal = personal_tables(featuriser.log)
    for number in range(len(description.tables)):
        name = name_table(description, number)
        if number in personal:
            yield f"It leaves out the table {name}, which describes users. Serve it with --table={name}=FILE."
        else:
            yield f"It holds the table {name}."
    if featuriser.fitted.item_counts:
        yield "Its item counts hold the times and items of the log's latest events, without their users."
    columns = personal_columns(featuriser.log)
    for field in featuriser.fitted.fields:
        if field.name in columns and (field.is_large or field.name == description.user):
            yield f"Its weights have a vector for each {field.name!r}. To do without, train with data.exclude."


def name_table(description: Description, number: int) -> str:
    """Returns what `--table` calls a side table: its file's name where that is plain and unique, else its position."""
    file_names = [Path(table.source.path.rstrip("*")).name for table in description.tables]
    stems = [name.partition(".")[0] for name in file_names]
    stem = stems[number]
    is_unique = [folded(other) for other in stems].count(folded(stem)) == 1
    if is_unique and re.fullmatch(r"[\w-]+", stem):
        return stem
    return str(number + 1)
