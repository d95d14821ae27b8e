"""Converts the journals of format version 1, whose entries have all the posted cells and no key.

Such an entry is JSON: the table, the row's number among the equal ones of its request, and its cells.
A key depends on how a description reads the cells, so this waits for a model. No cell is dropped: a later model may
describe a column that this one does not.
"""

import collections
import json
from collections.abc import Sequence

from hetero_mmoe.data import ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.database import Database
from hetero_mmoe.service.posted import TABLES, Post, PostedTable, Row, compact_json
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.tables.header import folded


def old_columns(database: Database) -> set[str]:
    """Returns the columns of some users' old entries. They are all that such a database knows of its log."""
    journals = next(database.old_journals(), {})
    return {folded(name) for journal in journals.values() for entry in journal for name in json.loads(entry)[2]}


def convert_old_journals(featuriser: Featuriser, database: Database) -> None:
    """If it is interrupted, the next call goes on."""
    for journals in database.old_journals():
        parsed = {user: [json.loads(entry) for entry in journal] for user, journal in journals.items()}
        posts = {}
        for table in TABLES:
            rows = [cells for journal in parsed.values() for name, _, cells in journal if name == table]
            posts[table] = iter(_read(featuriser, table, rows))
        entries = collections.defaultdict(list)
        for user, journal in parsed.items():
            for table, number, _ in journal:
                post = next(posts[table])
                entries[user].append(post._replace(cells=post.others | post.cells).entry(number))
            # Version 1 had a journal for each spelling, so one readable entry tells that of the others.
            spelling = max((entry.spelling for entry in entries[user]), default="")
            entries[user] = [entry._replace(spelling=spelling) for entry in entries[user]]
        database.replace_old_journals(entries)


def _read(featuriser: Featuriser, table: str, rows: Sequence[Row]) -> list[Post]:
    if not rows:
        return []
    try:
        return list(PostedTable(featuriser, table, rows).posts())
    except InputError:
        if len(rows) == 1:  # another model may be able to read it
            return [Post(ids.MISSING, "", table, rows[0], {}, compact_json(rows[0]), "")]
    half = len(rows) // 2
    return _read(featuriser, table, rows[:half]) + _read(featuriser, table, rows[half:])
