"""Which side tables and columns describe users. Exports and reports get passed around, so they leave those out."""

from pathlib import Path

import numpy as np

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import Tables
from hetero_mmoe.data.description import Description, SideTable, same_column
from hetero_mmoe.data.prepare.join import key_slot
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.table_owners import Uses, find_uses, read_earlier_uses
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.person_names import names_a_person, names_people

_FEWEST_OWNERS = 5
_UNSHARED = 0.8  # of the pairs of a user and a key, the share whose key nobody else has
_NEW_KEYS = 0.75  # of the rows after a user's first, the share with a new key. Above it, the keys are things shown


def personal_tables(model: Store) -> list[int]:
    """Returns the numbers of the side tables that describe people, or are joined through one that does."""
    personal: list[int] = []
    for number in range(len(model.description.tables)):
        if any(_is_joined_through(model, number, other) for other in personal) or _describes_people(model, number):
            personal.append(number)
    return personal


def personal_columns(model: Store) -> set[str]:
    """Returns the stored columns that name the user, or that a personal table provides."""
    description = model.description
    slots = {slot for number in personal_tables(model) for slot in model.sides[number]}
    return {name for name in description.kinds if _is_user(description, name) or description.slot(name) in slots}


def is_named_for_people(description: Description, table: SideTable) -> bool:
    """Returns whether the name of a table's key, or of its file, says that it is of people. The item's is not."""
    key = [name for name in table.key if not description.is_item(name)]
    stem = Path(table.source.path.rstrip("*")).name.partition(".")[0]
    return bool(key) and (any(map(names_a_person, key)) or names_people(stem))


def _describes_people(store: Store, number: int) -> bool:
    description = store.description
    table = description.tables[number]
    if _has_user_column(store, number) or is_named_for_people(description, table):
        return True
    if all(map(description.is_item, table.key)):
        return False
    if len(read_earlier_uses(store, number).keys):  # one day's log may be too small to show it again
        return True
    uses = find_uses(store, number)
    if not description.user:  # then any row may be another person's
        uses = Uses(np.arange(1, 1 + len(uses.keys), dtype=np.uint64), uses.keys)
    return belong_to_users(uses.where(uses.users != ids.MISSING))


def belong_to_users(uses: Uses) -> bool:
    """Returns whether keys have one user each, who comes back with them, as with addresses and devices.

    Items of a long tail have one user each too. But a user's next row has another of those.
    """
    users = len(np.unique(uses.users))
    pairs = uses.distinct()
    _, users_of_a_key = np.unique(pairs.keys, return_counts=True)
    are_unshared = np.count_nonzero(users_of_a_key == 1) >= _UNSHARED * len(pairs.keys)
    come_back = len(pairs.keys) - users <= _NEW_KEYS * (len(uses.keys) - users)
    return bool(users >= _FEWEST_OWNERS and are_unshared and come_back)


def _has_user_column(model: Tables, number: int) -> bool:
    """Returns whether the table has it in its key, as a feature, or as the key of a later table."""
    description = model.description
    side = model.sides[number]
    feature = same_column(description.user, description.kinds)
    if feature and description.slot(feature) in side:
        return True
    return any(
        _is_user(description, key) and (other == number or key_slot(other, part) in side)
        for other, table in enumerate(description.tables)
        for part, key in enumerate(table.key)
    )


def _is_joined_through(model: Tables, number: int, earlier: int) -> bool:
    """Returns whether an `earlier` table provides a part of this one's key. Rows bring their own item."""
    description = model.description
    return any(
        key_slot(number, part) in model.sides[earlier] and not description.is_item(key)
        for part, key in enumerate(description.tables[number].key)
    )


def _is_user(description: Description, column: str) -> bool:
    return description.user is not None and folded(column) == folded(description.user)
