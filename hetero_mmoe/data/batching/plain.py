"""Batches as plain arrays, with no axes for devices. `Ranker.apply` on one gives the logits that scoring gives."""

from collections.abc import Iterator

import numpy as np

from hetero_mmoe.batch import Batch, Targets
from hetero_mmoe.data.arrays import RowNumbers
from hetero_mmoe.data.batching.batches import PADDING, Batcher, find_weight_scale, pad_rows
from hetero_mmoe.data.batching.requests import Requests, group_requests, separate_rows
from hetero_mmoe.data.batching.row_groups import concatenate_groups, measure_groups
from hetero_mmoe.data.store import Log, Store

_SHORTEST_TIMELINE = 16
_MOST_EVENTS = 2**19  # in a batch of whole histories, with the padding


def iterate_split(
    batcher: Batcher, store: Store, split: str, size: int, rng: np.random.Generator | None, whole_requests: bool
) -> Iterator[tuple[Batch, Targets]]:
    """Yields each row of a split once, for a training loop of the user's own.

    Args:
        batcher: That of the store, with every column that the model reads.
        store: The data.
        split: "train", "valid" or "test".
        size: The most rows in a batch.
        rng: Shuffles the rows. Without one, they come in order of time.
        whole_requests: Whether a request's rows stay in one batch, with `Targets.request`. Each batch would then
            have another size, and be compiled anew, so all are padded to `size` with rows of weight 0.
    """
    span = store.rows(split)
    requests = group_requests(store, span, size) if whole_requests else separate_rows(span)
    first, sizes = measure_groups(requests.is_first)
    times = store.impressions["time"][requests.order[first]]
    order = rng.permutation(len(first)) if rng else np.argsort(times, stable=True)
    reordered, _ = concatenate_groups(first, sizes, order, len(requests.order))
    requests = Requests(requests.order[reordered], requests.is_first[reordered])

    weight_scale = find_weight_scale(store)
    for positions in _cut_into_batches(batcher, store, requests, size):
        rows, request = requests.take(pad_rows(positions, (size,)) if whole_requests else positions)
        yield (
            _gather(batcher, store, rows),
            batcher.gather_targets(rows, weight_scale, request if whole_requests else None),
        )


def iterate_rows(batcher: Batcher, log: Log, rows: RowNumbers, size: int) -> Iterator[tuple[RowNumbers, Batch]]:
    """Yields chosen rows in their order, up to `size` at a time, with their batch."""
    for positions in _cut_into_batches(batcher, log, Requests(rows, np.ones(len(rows), bool)), size):
        yield rows[positions], _gather(batcher, log, rows[positions])


def _cut_into_batches(batcher: Batcher, log: Log, requests: Requests, size: int) -> Iterator[RowNumbers]:
    """Yields each batch's positions in `requests.order`. It has as many whole requests as fit."""
    edges = np.append(np.flatnonzero(requests.is_first), len(requests.order))
    start = 0
    while start < len(edges) - 1:
        stop = int(np.searchsorted(edges, edges[start] + size, side="right")) - 1
        while batcher.keeps_state and stop - start > 1:
            count, length = _measure_timelines(log, requests.order[edges[start] : edges[stop]])
            if count * length <= _MOST_EVENTS:
                break
            stop = (start + stop) // 2
        yield np.arange(edges[start], edges[stop])
        start = stop


def _gather(batcher: Batcher, log: Log, rows: RowNumbers) -> Batch:
    """An encoder with a state reads whole histories, which are long, so then a user's rows share a timeline."""
    if not batcher.keeps_state:
        return batcher.gather_batch(rows)
    real_rows = np.where(rows == PADDING, rows[0], rows)
    count, length = _measure_timelines(log, real_rows)
    starts, timeline = np.unique(log.impressions["start"][real_rows], return_inverse=True)
    timeline_start = np.pad(starts, (0, count - len(starts)))
    end = timeline_start.copy()
    np.maximum.at(end, timeline, log.impressions["end"][real_rows])
    return batcher.gather_on_timelines(timeline_start, end, length, rows, timeline)


def _measure_timelines(log: Log, rows: RowNumbers) -> tuple[int, int]:
    """Returns how many timelines hold the rows' whole histories, and their length."""
    users = len(np.unique(log.impressions["start"][rows]))
    longest = int(log.history_lengths(rows).max(initial=_SHORTEST_TIMELINE))
    return _round_up(users), _round_up(longest)


def _round_up(size: int) -> int:
    """Returns the next power of two. Few shapes mean few compilations."""
    return 1 << (size - 1).bit_length()
