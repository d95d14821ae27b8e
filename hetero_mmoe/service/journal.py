"""The rows of a user's journal as a model's events."""

import json
from collections.abc import Sequence

from hetero_mmoe.errors import InputError
from hetero_mmoe.service.posted import TABLES, Row, outcome_columns
from hetero_mmoe.serving.featuriser import Featurised, Featuriser, merge_events
from hetero_mmoe.tables.header import folded


class MisfitError(InputError):
    """A model cannot read a row that an earlier model took."""


def events_of(featuriser: Featuriser, rows: Sequence[str]) -> Featurised | None:
    description = featuriser.description
    history = description.history
    if not (rows and history):
        return None
    is_read = {"events": history.events, "impressions": history.from_impressions}
    # A row lacks its empty cells, and any column that is newer than it.
    keys = [name for table in description.tables for name in table.key]
    columns = [*history.features, *outcome_columns(description), *keys, *filter(None, [history.engagement])]
    absent = dict.fromkeys(map(folded, columns))
    absent |= {folded(label.column): 0 for label in description.labels if label.column}
    parsed = json.loads(f"[{','.join(rows)}]")
    return _featurised(featuriser, [(table, absent | cells) for table, cells in parsed if is_read[table]])


def _featurised(featuriser: Featuriser, rows: list[tuple[str, Row]]) -> Featurised | None:
    """Rows of several requests may spell times in ways that cannot share a column. Those are read apart."""
    try:
        events, impressions = ([cells for name, cells in rows if name == table] for table in TABLES)
        return featuriser.read_events(events, impressions)
    except InputError as error:
        if len(rows) == 1:
            raise MisfitError(
                f"The model cannot read an event that was posted for this user ({error}) "
                "A model with other columns needs --states of its own."
            ) from None
    return merge_events([_featurised(featuriser, part) for part in (rows[: len(rows) // 2], rows[len(rows) // 2 :])])
