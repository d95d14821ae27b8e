"""Where the rows of a store come from: labelled impressions, or else the events that a recommender predicts."""

from typing import NamedTuple

from hetero_mmoe.data.description import Description
from hetero_mmoe.tasks import Task


class RowSource(NamedTuple):
    table: str  # the staged table that the rows are taken from
    noun: str  # what messages call the rows
    labelled_tasks: tuple[Task, ...]  # the tasks whose labels are read from the user's table

    @property
    def is_events(self) -> bool:
        return self.table == "events"


def find_row_source(description: Description) -> RowSource:
    if description.next_item:
        return RowSource(table="events", noun="events to predict", labelled_tasks=())
    return RowSource(table="impressions", noun="impressions", labelled_tasks=description.tasks)
