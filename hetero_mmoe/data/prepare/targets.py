"""For a `next_item` task: the events that are to be predicted stand in for impressions, and items get a catalogue."""

import numpy as np

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.event_copies import find_event_copies
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.tally import count_ids
from hetero_mmoe.data.target_events import is_predictable
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tasks import NextItemTask

_ROWS_AT_A_TIME = 1 << 18


def stage_targets(description: Description, database: Staging, events: Columns, among: range) -> None:
    """Fills the database's impressions from the events of whole users. Each has its row in `events` as `event`."""
    task = description.next_item
    assert task is not None
    slot = item_slot(description)
    copied_columns = ("user", "time", *map(description.slot, description.features))
    for start in among[::_ROWS_AT_A_TIME]:
        stop = min(start + _ROWS_AT_A_TIME, among.stop)
        is_wanted = is_predictable(task, events["engagement"][start:stop], events[slot][start:stop])
        is_copy = find_event_copies(task, events, events[slot], range(start, stop))
        rows = start + np.flatnonzero(is_wanted & ~is_copy)
        columns = {name: events[name][rows] for name in copied_columns}
        columns |= {
            "event": rows,
            "position": rows,
            "source": np.zeros(len(rows), np.int8),
            "lot": np.zeros(len(rows)),
            "label0": np.ones(len(rows), bool),
            "weight": np.ones(len(rows), np.float32),
        }
        database.insert("targets", columns)

    query = "SELECT * FROM targets"
    if not task.repeats:  # then only a user's first event with each item is predicted
        query += f' QUALIFY row_number() OVER (PARTITION BY "user", {slot} ORDER BY position) = 1'
    database.row(f"CREATE TABLE impressions AS {query}")


def check_engagements(task: NextItemTask, database: Staging, events: Columns) -> None:
    """Refuses a kind of event to predict that no event has."""
    present = count_ids([events["engagement"]]).ids
    for name in task.engagement:
        joined_names = [joined for joined in task.joined if name in joined.split("+")]
        if np.isin(ids.of_texts([name, *joined_names]), present).any():
            continue
        listed = ", ".join(map(str, [ids.MISSING, *present[:100].tolist()]))
        (names,) = database.row(f"SELECT list(DISTINCT text ORDER BY text) FROM names WHERE id IN ({listed})")
        hint = suggest(name, names or ())
        raise InputError(f"`tasks.{task.name}.engagement` has {name!r}, and no event does. {hint}")


def list_all_items(description: Description, events: Columns, sides: list[Columns]) -> np.ndarray:
    """Returns the catalogue, sorted: the items of the events, and of the side tables that have the item as key."""
    return count_ids([events[item_slot(description)], *_find_item_lists(description, sides)]).ids


def find_delisted(description: Description, sides: list[Columns], earlier: Store) -> np.ndarray:
    """Returns the items that the side tables list no longer. They are still in the events."""
    lists = _find_item_lists(description, sides)
    if not lists:
        return np.unique(earlier.delisted)
    ever_listed = np.concatenate([earlier.delisted, *_find_item_lists(earlier.description, earlier.sides)])
    return np.setdiff1d(ever_listed, np.concatenate(lists))


def _find_item_lists(description: Description, sides: list[Columns]) -> list[np.ndarray]:
    tables = zip(description.tables, sides, strict=True)
    return [side["key"] for table, side in tables if description.lists_items(table)]
