"""The known ids that an export carries: every column's spelling, and the ids of those that identify no person."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.id_matching import KnownColumn
from hetero_mmoe.data.known_ids import KNOWN_TABLE, KnownIds, id_columns, known_ids
from hetero_mmoe.data.personal import personal_columns
from hetero_mmoe.data.spelling import Spelling
from hetero_mmoe.data.store import Store
from hetero_mmoe.hashing import hash_rows

_SAMPLE_ROWS = 1 << 20
_USERS_OF_A_SHARED_ID = 1.5  # on average
_DIGITS_OF_A_COUNTER = 5  # numbers that are no longer occur in unrelated columns too


def export_known_ids(store: Store, folder: ArrayFolder) -> dict[str, Any]:
    """Writes the ids into an export, and returns the manifest's entry for `import_known_ids`."""
    known = known_ids(store)
    personal = personal_columns(store)
    spellings = {}
    for name, slot in id_columns(store.description).items():
        column = known[name]
        if slot and column.ids is not None and name not in personal and not _is_personal(store, known, name, slot):
            folder.append(KNOWN_TABLE, {slot: column.ids})
        if column.spelling:
            spellings[name] = dataclasses.asdict(column.spelling)
    return spellings


def import_known_ids(description: Description, folder: ArrayFolder, spellings: Mapping[str, Any]) -> KnownIds:
    stored = folder.read(KNOWN_TABLE)
    known = {}
    for name, slot in id_columns(description).items():
        spelling = Spelling.from_json(spellings[name]) if name in spellings else None
        known[name] = KnownColumn(stored.get(slot or ""), spelling, name == description.user)
    return known


def _is_personal(store: Store, known: KnownIds, name: str, slot: str) -> bool:
    description = store.description
    if name == description.user:
        return True
    if slot == "engagement" or description.is_item(name):
        return False
    if description.user and _names_users(known[name], known[description.user]):
        return True
    return _is_seldom_shared(store, slot)


def _is_seldom_shared(store: Store, slot: str) -> bool:
    """Returns whether a column's ids mostly belong to one user each, as those of devices do."""
    rows = store.impressions if slot in store.impressions else store.events
    cells = rows[slot][:_SAMPLE_ROWS]
    if slot in store.pools:
        cells = store.pools[slot].take(cells, 1)[:, 0]
    # With no user, any row may be another person's.
    users = rows["user"][:_SAMPLE_ROWS] if store.description.user else np.arange(len(cells))
    return len(np.unique(hash_rows([users, cells]))) < _USERS_OF_A_SHARED_ID * len(np.unique(cells))


def _names_users(column: KnownColumn, users: KnownColumn) -> bool:
    """Returns whether most of a column's ids are those of users, as with authors or friends."""
    if column.ids is None or users.ids is None:
        return False
    spelling = column.spelling
    if spelling and not spelling.has_letters and spelling.shortest <= _DIGITS_OF_A_COUNTER:
        return False
    return 2 * len(np.intersect1d(column.ids, users.ids)) > len(column.ids)
