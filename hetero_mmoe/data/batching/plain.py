"""The batches of a split as plain arrays, with no axes for devices, for a training loop of the user's own."""

from collections.abc import Iterator

import numpy as np

from hetero_mmoe.batch import Batch, Targets
from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.batches import Batcher, find_weight_scale
from hetero_mmoe.data.batching.requests import group_requests, separate_rows
from hetero_mmoe.data.batching.runs import concatenate_runs, measure_runs
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.store import Store


def iterate_batches(
    store: Store,
    fitted: Fitted,
    config: Config,
    split: str,
    batch_size: int,
    seed: int | None = None,
    whole_requests: bool = False,
) -> Iterator[tuple[Batch, Targets]]:
    """Yields each row of the split once. All batches have one shape, and the rows that fill them up have weight 0.

    Args:
        store: The data, with every column that the model reads.
        fitted: The model's fields.
        config: It sets the length of the histories.
        split: "train", "valid" or "test".
        batch_size: The rows of a batch.
        seed: Shuffles the rows. Without one, they come in the store's order.
        whole_requests: Whether a request's rows stay in one batch, with `Targets.request`.
    """
    rows = store.rows(split)
    if rows.start == rows.stop:
        return
    batcher = Batcher(store, fitted, config)
    weight_scale = find_weight_scale(store)
    requests = group_requests(store, rows, batch_size) if whole_requests else separate_rows(rows)

    first, size = measure_runs(requests.is_first)
    order = np.arange(len(first)) if seed is None else np.random.default_rng(seed).permutation(len(first))
    rows_before = np.r_[0, size[order].cumsum()]
    start = 0
    while start < len(order):
        stop = int(np.searchsorted(rows_before, rows_before[start] + batch_size, side="right")) - 1
        positions, _ = concatenate_runs(first, size, order[start:stop], batch_size)
        batch_rows, request = requests.take(positions)
        targets = batcher.targets(batch_rows, weight_scale, request if whole_requests else None)
        yield batcher.batch(batch_rows), targets
        start = stop
