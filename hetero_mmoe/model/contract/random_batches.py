"""Random batches for any fields, and ways to change the parts of one that a row must not depend on."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hetero_mmoe.batch import Batch, Field, Impressions, Timelines

ROWS = 6
_TIMELINES = 7  # another number, so that a class cannot take one axis for the other
_ROW_WITHOUT_FUTURE = 3
_DISTINCT_IDS = 4  # so few that events often match a candidate. One is the missing id
_IDS_IN_A_CELL = 3
_START = 1_600_000  # in 2024, as the high half of a time, whose unit is 18 minutes
_GAPS = (0, 1, 20)  # in that unit. Some events share an instant


def make_random_batch(
    fields: Sequence[Field], events: int, counts_shape: tuple[int, ...] | None, version: int = 0
) -> Batch:
    """Returns rows that see none, some and all of a timeline's `events`. Some share a timeline.

    Every event is older than every candidate, so that only the cut-off tells what a row may see. Each `version` has
    other values throughout, and lies wholly after the one before it in time.
    """
    random = np.random.default_rng(version)
    span = max(_GAPS) * events + 1
    start = _START + 2 * span * version
    event_times = start + random.choice(_GAPS, (_TIMELINES, events)).cumsum(axis=1)
    event_fields = [field for field in fields if field.on_event and events]
    timelines = Timelines(
        {field.name: make_random_cells(field, (_TIMELINES, events), random) for field in event_fields},
        _as_time(event_times),
    )

    timeline = np.array([1, 1, 1, 0, 5, 3], np.int32)
    cutoff = np.array([0, 1, events // 2, events, events - 1, 3], np.int32).clip(0, events)
    candidates = {field.name: make_random_cells(field, (ROWS,), random) for field in fields if field.on_candidate}
    for field in fields:
        if field.on_candidate and field.kind in ("id", "ids"):
            # A missing id matches nothing, so it could show no leak. Only the row that has no future lacks its ids.
            is_missing = candidates[field.name][..., :1] == 0
            candidates[field.name] = np.where(is_missing, np.uint32(1), candidates[field.name])
            candidates[field.name][_ROW_WITHOUT_FUTURE] = 0
    impressions = Impressions(
        candidates,
        _as_time(start + span + np.arange(ROWS)),
        np.roll(timeline, version),
        np.roll(cutoff, version),
        None if counts_shape is None else random.random((ROWS, *counts_shape), np.float32),
    )
    return Batch(timelines, impressions)


def make_random_cells(field: Field, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Returns cells of the field's kind, of which some are missing."""
    if field.kind == "index":
        return random.integers(field.size, size=shape, dtype=np.int32)
    if field.kind in ("id", "ids"):
        low = random.integers(_DISTINCT_IDS, size=(*shape, _IDS_IN_A_CELL) if field.kind == "ids" else shape)
        return np.stack([low, low % 2], axis=-1).astype(np.uint32)
    values = random.random((*shape, field.size) if field.kind == "vector" else shape, np.float32)
    values[random.random(shape) < 0.2] = np.nan
    return values


def replace_future(batch: Batch, other: Batch, row: int) -> Batch:
    """Returns the batch with the events of `other` from the row's cut-off on, in the row's timeline."""
    is_future = np.zeros(batch.timelines.time.shape[:2], bool)
    is_future[batch.impressions.timeline[row], batch.impressions.cutoff[row] :] = True
    return batch._replace(timelines=_where(is_future, other.timelines, batch.timelines))


def make_future_match(batch: Batch, other: Batch, row: int) -> Batch:
    """Like `replace_future`, but every later event has the candidate's own cells."""
    candidates = batch.impressions.fields
    cells = other.timelines.fields
    matching = {name: np.broadcast_to(candidates[name][row], cells[name].shape) for name in cells if name in candidates}
    return replace_future(batch, other._replace(timelines=other.timelines._replace(fields=cells | matching)), row)


def make_future_differ(batch: Batch, other: Batch, row: int) -> Batch:
    """Like `replace_future`, but no later event has an id that a candidate has. Among random ones, some always do."""
    cells = dict(other.timelines.fields)
    for name, values in cells.items():
        if values.dtype == np.uint32:
            cells[name] = values + np.uint32(_DISTINCT_IDS)
    return replace_future(batch, other._replace(timelines=other.timelines._replace(fields=cells)), row)


def hide_future_from_all(batch: Batch, row: int) -> Batch:
    """Returns the batch in which no row of this row's timeline has a later cut-off than it has."""
    impressions = batch.impressions
    is_later = (impressions.timeline == impressions.timeline[row]) & (impressions.cutoff > impressions.cutoff[row])
    cutoff = np.where(is_later, impressions.cutoff[row], impressions.cutoff)
    return batch._replace(impressions=impressions._replace(cutoff=cutoff))


def replace_other_rows(batch: Batch, other: Batch, row: int) -> Batch:
    """Returns `other`, with only this row and its timeline from the batch."""
    is_row = np.arange(ROWS) == row
    is_its_timeline = np.arange(_TIMELINES) == batch.impressions.timeline[row]
    return Batch(
        _where(is_its_timeline, batch.timelines, other.timelines), _where(is_row, batch.impressions, other.impressions)
    )


def put_another_user_first(batch: Batch, other: Batch, events: int) -> Batch:
    """Returns the batch with each timeline's first `events` from `other`, and dated 2,000 years earlier."""
    long_ago = other.timelines._replace(time=other.timelines.time - np.array([2**26, 0], np.int32))
    is_first = np.arange(batch.timelines.time.shape[1])[None] < events
    return batch._replace(timelines=_where(is_first, long_ago, batch.timelines))


def _where(condition: np.ndarray, chosen: Any, otherwise: Any) -> Any:
    """`np.where` for trees of arrays, with a condition on their leading axes."""

    def choose(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.where(np.expand_dims(condition, tuple(range(condition.ndim, first.ndim))), first, second)

    return jax.tree.map(choose, chosen, otherwise)


def _as_time(high: np.ndarray) -> np.ndarray:
    return np.stack([high, np.zeros_like(high)], axis=-1).astype(np.int32)
