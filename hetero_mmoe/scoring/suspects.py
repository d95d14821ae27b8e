"""What a ranker whose result is too good to be true may have taken the label from."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int64

from hetero_mmoe.data.plain_columns import plain_columns
from hetero_mmoe.data.store import Store
from hetero_mmoe.leaks.results import Suspect, doubt_result
from hetero_mmoe.scoring.task_metrics import counted_rows

Rows = Int64[np.ndarray, " rows"]

_MOST_ROWS = 1 << 16
_FEATURE_ADVICE = "Unless it is known before the outcome, remove it from `features`."
_EVENT_ADVICE = (
    "If that event follows from the outcome, its time is too early: check `timezone`, and set `history.delay` to more "
    "than the clocks can differ."
)


def doubt_tasks(store: Store, excluded: Sequence[str], split: str, metrics: dict[str, dict[str, Any]]) -> list[str]:
    """Returns a warning for each task whose AUC on a split is too good to be true. `excluded` is `data.exclude`."""
    warnings = []
    for i, task in enumerate(store.description.tasks):
        auc = metrics.get(task.name, {}).get("auc")
        if auc is None:
            continue
        judged = _sample_rows(store, split, i)
        training = _sample_rows(store, "train", i)
        if not len(training):  # all rows are judged
            training, judged = judged[::2], judged[1::2]
        labels = store.impressions["labels"][:, i]
        suspects = partial(_list_suspects, store, excluded, training, judged)
        doubt = doubt_result(auc, labels[training], labels[judged], suspects)
        if doubt:
            warnings.append(f"{task.name}: {doubt}")
    return warnings


def _sample_rows(store: Store, split: str, task: int) -> Rows:
    rows = store.rows(split)
    counted = rows.start + np.flatnonzero(counted_rows(store, rows)[:, task])
    return counted[:: len(counted) // _MOST_ROWS + 1]


def _list_suspects(store: Store, excluded: Sequence[str], training: Rows, judged: Rows) -> Iterator[Suspect]:
    description = store.description
    rows = np.concatenate([training, judged])

    def suspect(name: str, advice: str, values: np.ndarray, is_category: bool) -> Suspect:
        return Suspect(name, advice, values[: len(training)], values[len(training) :], is_category)

    if description.user:
        advice = "A user's rows share their label, so judge on other users: give `split` files of their own."
        yield suspect("who the user is", advice, store.impressions["user"][rows], True)
    for name in (name for name in description.features if name not in (*excluded, *description.left_out)):
        for column in plain_columns(store, name, rows):
            yield suspect(f"the feature {name!r}", _FEATURE_ADVICE, *column)
    if description.history:
        latest = np.where(store.history_lengths(rows) > 0, store.impressions["end"][rows] - 1, 0)  # event 0 is blank
        ages = store.impressions["time"][rows] - store.events["time"][latest]
        yield suspect("the age of the user's latest event", _EVENT_ADVICE, np.where(latest > 0, ages, np.nan), False)
        yield suspect("the kind of the user's latest event", _EVENT_ADVICE, store.events["engagement"][latest], True)
        for name in (name for name in description.history.features if description.features[name] == "id"):
            slot = description.slot(name)
            matches = store.impressions[slot][rows] == store.events[slot][latest]
            yield suspect(f"whether the user's latest event has the row's {name!r}", _EVENT_ADVICE, matches, True)
    if description.time:
        advice = "The labels come in runs. Check how the rows were collected and dated."
        yield suspect("the hour of the day", advice, store.impressions["hour"][rows], True)
    if "content" in store.impressions:
        advice = "If those are copies, remove them. If they are one person's, give `split` files of other people."
        yield suspect("training rows with the same features", advice, store.impressions["content"][rows], True)
