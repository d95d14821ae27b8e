"""Finds a day whose labels the starting model of a warm start finds wildly unlikely.

Training would follow such labels, and validation would approve, since it reads the same ones. Rates and tastes do
drift, so a change must be both large and far beyond chance.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import rel_entr

from hetero_mmoe import metrics
from hetero_mmoe.data.clock import format_time, wall_clock
from hetero_mmoe.data.prepare.row_source import find_row_source
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.scoring.scorer import open_scorer
from hetero_mmoe.scoring.task_metrics import find_counted_rows
from hetero_mmoe.storage.saved_model import load_best_model
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tables.times import DAY
from hetero_mmoe.tasks import Task, compute_scores

_ROWS = 2**16  # that are scored
_FACTOR = 5  # by which the odds or the amounts must change
_STANDARD_ERRORS = 4.5
_FEWEST_AMOUNTS = 10
_CLEAR_AUC = 0.65
_REVERSED_AUC = 0.45
_Values = Float[np.ndarray, " rows"]


class _Day(NamedTuple):
    """A day's rows of one task."""

    outcomes: _Values
    scores: _Values
    weights: _Values
    has_known_item: Bool[np.ndarray, " rows"]


class _Before(NamedTuple):
    """A task in the model's own log."""

    positive_share: float
    median_amount: float
    lowest_auc: float  # that its test rows leave plausible


def refuse_broken_labels(model: Workdir, store: Store, untrained: set[str]) -> None:
    """Refuses a store, naming the day and the task. With several processes, all must call it."""
    if not find_row_source(store.description).labelled_tasks:
        return
    rows = _sample_new_rows(model.store, store)
    scores = compute_scores(
        model.tasks, open_scorer(model, store, rows).compute_outputs(load_best_model(model.path), rows).logits
    )
    description = store.description
    times = store.impressions["time"][rows]
    days = wall_clock(times, description.timezone) // DAY
    item = model.store.manifest["item"]
    has_known_item = np.ones(len(rows), bool)
    if item in description.features:
        has_known_item = model.store.has_trained_on(store.impressions[description.slot(item)][rows])
    outcomes = store.outcomes(rows).astype(float)
    weights = store.impressions["weight"][rows].astype(float)
    is_counted = find_counted_rows(store, slice(None))[rows] & (weights > 0)[:, None]
    positions = {task.name: position for position, task in enumerate(description.tasks)}
    for old, task in enumerate(model.tasks):
        before = _summarise_task(model, old) if task.name in positions.keys() - untrained else None
        if before is None:
            continue
        new = positions[task.name]
        for day in np.unique(days[is_counted[:, new]]):
            at = is_counted[:, new] & (days == day)
            sample = _Day(outcomes[at, new], scores[at, old], weights[at], has_known_item[at])
            for finding in _list_findings(task, sample, before):
                date = format_time(int(times[at][0]), description.timezone)[:10]
                where = f"on {date}" if description.time else "in this log"
                raise InputError(
                    f"The labels of task {task.name!r} look broken {where}: {finding}. "
                    f"Check the column {description.labels[new].column!r}, or leave out those rows. "
                    "If the change is real, add --insist (in Python, `insist=True`)."
                )


def _sample_new_rows(earlier: Store, store: Store) -> np.ndarray:
    """Returns some of the rows that are later than the earlier log, or of all if there are none."""
    clock = earlier.description.clock
    rows = np.flatnonzero(store.impressions["time"] > clock.last) if clock else np.zeros(0, int)
    if not len(rows):
        rows = np.arange(len(store))
    return np.sort(np.random.default_rng(0).choice(rows, min(len(rows), _ROWS), replace=False))


def _summarise_task(model: Workdir, task: int) -> _Before | None:
    store = model.store
    is_counted = find_counted_rows(store, slice(None))[:, task] & (store.impressions["weight"] > 0)
    outcomes = store.outcomes(slice(None))[:, task]
    is_positive = outcomes > 0
    if not (is_counted & is_positive).any():
        return None
    share = np.average(is_positive[is_counted], weights=store.impressions["weight"][is_counted])
    lowest_auc = 0.0
    # Without `time`, the warm starts of earlier releases evaluated learned rows, so their AUC proves nothing.
    may_be_flattered = store.manifest.get("earlier_model") and "learned_rows" not in store.manifest["arrays"]
    if (model.path / "metrics.json").exists() and (store.description.time or not may_be_flattered):
        auc = json.loads((model.path / "metrics.json").read_bytes())["test"][model.tasks[task].name].get("auc")
        if auc is not None:
            test = store.rows("test")
            lowest_auc = auc - 2 * _estimate_auc_error(is_positive[test][is_counted[test]])
    return _Before(float(share), float(np.median(outcomes[is_counted & is_positive].astype(float))), lowest_auc)


def _list_findings(task: Task, day: _Day, before: _Before) -> Iterator[str]:
    """Yields what is wrong, in words. A model may be miscalibrated, so a level must differ from its log's too."""
    is_positive = day.outcomes > 0
    count = len(is_positive)
    rows = day.weights.sum() ** 2 / (day.weights**2).sum()  # the effective number
    share = float(np.average(is_positive, weights=day.weights))
    observed = float(np.average(day.outcomes, weights=day.weights))
    expected = float(np.average(day.scores, weights=day.weights))
    if task.is_binary:
        if _are_far_apart(share, expected, rows) and _are_far_apart(share, before.positive_share, rows):
            yield f"{share:.2%} of {count:,} rows are positive, where the starting model expects {expected:.2%}"
        yield from _check_order(day, before)
    elif not expected / _FACTOR < observed < expected * _FACTOR:
        amounts = day.outcomes[is_positive]
        has_other_unit = len(amounts) >= _FEWEST_AMOUNTS and not (
            1 / _FACTOR < np.median(amounts) / before.median_amount < _FACTOR
        )
        if has_other_unit or _are_far_apart(share, before.positive_share, rows):
            yield f"the mean of {count:,} rows is {observed:,.2f}, where the starting model expects {expected:,.2f}"


def _are_far_apart(share: float, expected: float, rows: float) -> bool:
    """Returns whether the odds differ by the factor, and by a likelihood-ratio test beyond chance."""
    expected = float(np.clip(expected, 1e-6, 1 - 1e-6))
    products = sorted([share * (1 - expected), expected * (1 - share)])
    deviance = 2 * rows * (rel_entr(share, expected) + rel_entr(1 - share, 1 - expected))
    return products[1] > _FACTOR * products[0] and deviance > _STANDARD_ERRORS**2


def _check_order(day: _Day, before: _Before) -> Iterator[str]:
    """Finds labels that are reversed, or that belong to other rows. New items are no evidence of the latter."""
    floors = [(np.ones(len(day.scores), bool), _REVERSED_AUC)]
    if before.lowest_auc > _CLEAR_AUC:
        floors.append((day.has_known_item, (before.lowest_auc + 0.5) / 2))
    for at, floor in floors:
        is_positive = day.outcomes[at] > 0
        auc = metrics.auc(is_positive, day.scores[at], day.weights[at])
        if auc is not None:
            error = _estimate_auc_error(is_positive)
            is_no_better_than_chance = auc < max(0.5 + 2 * error, 0.52)
            if is_no_better_than_chance and auc + _STANDARD_ERRORS * error < floor:
                cause = "reversed" if auc < _REVERSED_AUC else "those of other rows"
                yield f"the starting model has an AUC of {auc:.2f} on {at.sum():,} rows, as if the labels were {cause}"


def _estimate_auc_error(is_positive: Bool[np.ndarray, " rows"]) -> float:
    """Returns the standard error of an AUC that is at chance."""
    positives = int(is_positive.sum())
    return ((len(is_positive) + 1) / (12 * positives * (len(is_positive) - positives))) ** 0.5
