"""Which of a model's networks reads which fields."""

from typing import NamedTuple

from hetero_mmoe.config import Config
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.fitted import NEXT_ITEM_SCORES, Fitted
from hetero_mmoe.data.target_events import is_target
from hetero_mmoe.next_item.past_items import IS_TARGET, ITEM
from hetero_mmoe.next_item.pretraining import read_pretraining


class NetworkFields(NamedTuple):
    """What was fitted for each network, or None if the model lacks it. The rest is for a model that has both."""

    ranker: Fitted | None
    next_item: Fitted | None
    next_item_config: Config | None = None
    computed: tuple[str, ...] = ()  # the ranker's fields that no request brings, since they are next-item scores
    computed_from: int = 0  # a time. The next-item model learned the events before it, so earlier rows get no scores


def divide_fields(description: Description, fitted: Fitted) -> NetworkFields:
    if description.next_item:
        return NetworkFields(ranker=None, next_item=fitted)
    pretraining = read_pretraining(fitted)
    if pretraining is None:
        return NetworkFields(ranker=fitted, next_item=None)
    computed = tuple(NEXT_ITEM_SCORES) if fitted.reads_next_item_scores else ()
    return NetworkFields(fitted, pretraining.fitted, pretraining.config, computed, pretraining.until)


def make_past_item_cells(description: Description, events: Columns) -> Cells:
    """Returns what the counts of past items need of some events. It is empty unless the model recommends."""
    task = description.recommends
    if task is None:
        return {}
    items = events[description.slot(str(description.item))]
    return {ITEM: items, IS_TARGET: is_target(task, events["engagement"])}
