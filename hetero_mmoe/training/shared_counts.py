"""In a run of several processes, the leader works out the lifelong counts once, and all map them."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

import jax

from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.batching.log_counts import LogCounts, compute_signature
from hetero_mmoe.devices import cluster
from hetero_mmoe.storage import files
from hetero_mmoe.storage.workdir import Workdir


@contextlib.contextmanager
def share_counts(workdir: Workdir) -> Iterator[Workdir]:
    """Yields the workdir with the counts in its store. Their file is removed at the end, or by the next start."""
    store = workdir.store
    fitted = workdir.fitted
    max_ids = workdir.config.data.max_ids
    if jax.process_count() == 1 or not fitted.has_counts or compute_signature(fitted, max_ids) in store.counts:
        yield workdir
        return
    folder = workdir.path / f"{files.PARTIAL}counts"

    def save_counts() -> str:
        folder.mkdir()
        layout = LogCounts(store, fitted, max_ids).save(folder)
        return json.dumps(layout)

    try:
        layout = json.loads(cluster.run_on_leader(save_counts))
        counts = ArrayFolder(folder, layout).read("counts")["values"]
        store_with_counts = dataclasses.replace(store, counts={compute_signature(fitted, max_ids): counts})
        yield dataclasses.replace(workdir, store=store_with_counts)
    finally:
        if cluster.is_leader():
            files.remove(folder)
