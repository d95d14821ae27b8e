"""For a `next_item` task: the events that are to be predicted stand in for impressions, and items get a catalogue."""

import numpy as np

from hetero_mmoe.data import ids
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.event_copies import find_event_copies
from hetero_mmoe.data.prepare.staging import Staging
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.tally import tally
from hetero_mmoe.data.target_events import is_target
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tasks import NextItemTask

_ROWS_AT_A_TIME = 1 << 18


def stage_targets(description: Description, database: Staging, events: Columns, among: range) -> None:
    """Fills the database's impressions from the events of whole users. Each has its row in `events` as `event`."""
    task, item = description.next_item, description.slot(str(description.item))
    assert task is not None
    for start in among[::_ROWS_AT_A_TIME]:
        part = slice(start, min(start + _ROWS_AT_A_TIME, among.stop))
        is_wanted = is_target(task, events["engagement"][part]) & (events[item][part] != ids.MISSING)
        is_copy = find_event_copies(task, events, events[item], range(part.start, part.stop))
        rows = start + np.flatnonzero(is_wanted & ~is_copy)
        columns = {name: events[name][rows] for name in ("user", "time", *map(description.slot, description.features))}
        columns |= {"event": rows, "position": rows, "source": np.zeros(len(rows), np.int8), "lot": rows * 0.0}
        database.insert("targets", columns | {"label0": rows > 0, "weight": np.ones(len(rows), np.float32)})
    firsts = f'QUALIFY row_number() OVER (PARTITION BY "user", {item} ORDER BY position) = 1' * (not task.repeats)
    database.row(f"CREATE TABLE impressions AS SELECT * FROM targets {firsts}")


def check_engagements(task: NextItemTask, database: Staging, events: Columns) -> None:
    met = tally([events["engagement"]]).ids
    for name in task.engagement:
        if not np.isin(ids.of_texts([name, *(x for x in task.joined if name in x.split("+"))]), met).any():
            listed = ", ".join(map(str, [ids.MISSING, *met[:100].tolist()]))
            (names,) = database.row(f"SELECT list(DISTINCT text ORDER BY text) FROM names WHERE id IN ({listed})")
            raise InputError(
                f"`tasks.{task.name}.engagement` has {name!r}, and no event does. {suggest(name, names or ())}"
            )


def all_items(description: Description, events: Columns, sides: list[Columns]) -> np.ndarray:
    """Returns the catalogue, sorted: the items of the events, and of the side tables that have the item as key."""
    return tally([events[description.slot(str(description.item))], *_listed(description, sides)]).ids


def delisted(description: Description, sides: list[Columns], earlier: Store) -> np.ndarray:
    """Returns the items that the side tables list no longer. They are still in the events."""
    now = _listed(description, sides)
    before = [earlier.delisted, *(_listed(earlier.description, earlier.sides) if now else ())]
    return np.setdiff1d(np.concatenate(before), np.concatenate([earlier.delisted[:0], *now]))


def _listed(description: Description, sides: list[Columns]) -> list[np.ndarray]:
    return [
        side["key"] for table, side in zip(description.tables, sides, strict=True) if description.lists_items(table)
    ]
