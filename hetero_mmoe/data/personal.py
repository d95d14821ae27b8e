"""Which side tables and columns describe users. Exports and reports get passed around, so they leave those out."""

from hetero_mmoe.data.catalogue import Tables
from hetero_mmoe.data.description import Description, same_column
from hetero_mmoe.data.prepare.join import key_slot
from hetero_mmoe.tables.header import folded


def personal_tables(model: Tables) -> list[int]:
    """Returns the numbers of the side tables that have the user's column, or are joined through one that has."""
    personal: list[int] = []
    for number in range(len(model.description.tables)):
        if _has_user_column(model, number) or any(_is_joined_through(model, number, other) for other in personal):
            personal.append(number)
    return personal


def personal_columns(model: Tables) -> set[str]:
    """Returns the stored columns that name the user, or that a personal table provides."""
    description = model.description
    slots = {slot for number in personal_tables(model) for slot in model.sides[number]}
    return {name for name in description.kinds if _is_user(description, name) or description.slot(name) in slots}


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
