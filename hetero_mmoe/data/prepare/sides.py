"""Side tables: each is stored once, sorted by the fingerprint of its key and then by the time it became known."""

import numpy as np

from hetero_mmoe.data import clock, ids
from hetero_mmoe.data.arrays import ArrayFolder, Arrays, Columns
from hetero_mmoe.data.description import Description, SideTable
from hetero_mmoe.data.prepare.join import combined, key_slot
from hetero_mmoe.data.prepare.rows import RowReader
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.data.prepare.zones import check_zone
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.reader import Reader
from hetero_mmoe.tables.times import MINUTE, SECOND


def write_sides(row_reader: RowReader, database: Staging, folder: ArrayFolder) -> list[Columns]:
    description = row_reader.description
    own = Reader(description.impressions).present(description.kinds) if description.tables else []
    providers, sides = dict[str, str](), []
    for number, table in enumerate(description.tables):
        reader = Reader(table.source)
        fields = [name for name in reader.present(description.kinds) if name not in table.key]
        for name in fields:
            if name in providers and name not in own:
                raise InputError(f"{providers[name]} and {table.source.path} both have {name!r}. Rename it in one.")
            providers[name] = table.source.path
        sides.append(write_side(row_reader, reader, database, folder, number, fields))
    return sides


def write_side(
    row_reader: RowReader, reader: Reader, database: Staging, folder: Arrays, number: int, fields: list[str]
) -> Columns:
    _stage(row_reader, reader, database, number, fields)
    order = "key, known" if row_reader.description.tables[number].time else "key"
    for columns in database.columns(f"SELECT * FROM side{number} ORDER BY {order}"):
        folder.append(f"side{number}", columns)  # `key`, which is sorted; `known`, a time, if it is dated; the fields
    return folder.read(f"side{number}")


def later_keys(description: Description, number: int) -> dict[str, str]:
    """Returns the key columns of the tables after this one, by the slots under which it would store them."""
    others = enumerate(description.tables[number + 1 :], number + 1)
    return {key_slot(i, part): name for i, other in others for part, name in enumerate(other.key)}


def check_period(table: SideTable, side: Columns, first: int) -> None:
    """Refuses a version that is far too early for a log that starts at `first`. A round time means "always"."""
    if table.time and clock.disagree(side["known"].min(), np.array(first)):
        for chunk in Reader(table.source).read([table.time]):
            times = chunk.times(table.time).earliest
            local = clock.wall_clock(times, chunk.notation.timezone or "UTC")
            is_round = np.minimum(times % (15 * MINUTE), local % (15 * MINUTE)) <= SECOND
            strays = (times < first) & clock.disagree(times, np.array([first])) & ~is_round
            if strays.any():
                raise chunk.refuse(table.time, row := int(strays.argmax()), clock.far_apart(int(times[row]), first))


def _stage(row_reader: RowReader, reader: Reader, database: Staging, number: int, fields: list[str]) -> None:
    description, table = row_reader.description, row_reader.description.tables[number]
    later = later_keys(description, number)
    carried, identifying = reader.present(later.values()), [*table.key, *filter(None, [table.time])]
    for chunk in row_reader.chunks(reader, [*identifying, *fields, *carried]):
        columns = _identity(row_reader, table, chunk)
        if description.lists_items(table):
            row_reader.named(row_reader.id_texts(chunk, table.key[0]))
        columns |= {description.slot(name): row_reader.field(chunk, name)[0] for name in fields}
        columns |= {slot: row_reader.key(chunk, name) for slot, name in later.items() if name in carried}
        database.insert(f"side{number}", columns)
    if f"side{number}" not in database:
        raise InputError(f"{table.source.path} has no rows. Fill it, or remove it from `tables`.")

    names = ["key", "known"] if table.time else ["key"]
    query = f"SELECT {', '.join(names)} FROM side{number} GROUP BY ALL HAVING count(*) > 1 ORDER BY ALL LIMIT 1"
    if repeated := database.row(query):
        problem = "is a repeated key. Keep one row for each, or give the table a `time` if its rows are dated."
        if table.time:
            problem = f"is a repeated key, with the same {table.time!r}. Keep one of those rows."
        seen = 0
        for chunk in reader.read(identifying):
            same = [
                column == value
                for column, value in zip(_identity(row_reader, table, chunk).values(), repeated, strict=True)
            ]
            for row in np.flatnonzero(np.all(same, axis=0)):
                if (seen := seen + 1) == 2:
                    raise chunk.refuse(table.key[0], int(row), problem)


def _identity(row_reader: RowReader, table: SideTable, chunk: Chunk) -> Columns:
    """The rows' keys and, in a dated table, the last moment at which each may still have been unknown."""
    keys = [row_reader.key(chunk, name) for name in table.key]
    for name, key in zip(table.key, keys, strict=True):
        if (missing := key == ids.MISSING).any():
            raise chunk.refuse(name, int(missing.argmax()), "is a missing key. Give the row one, or remove it.")
    if table.time is None:
        return {"key": combined(keys)}
    times = chunk.times(table.time)
    check_zone(row_reader.description, chunk, table.time, times)
    known = row_reader.times.known_from(chunk, table.time, times, "side table")
    return {"key": combined(keys), "known": known - 1}
