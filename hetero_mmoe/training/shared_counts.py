"""In a run of several processes, the leader works out the lifelong counts once, and all map them."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

import jax

from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.batching.log_counts import LogCounts, signature
from hetero_mmoe.devices import cluster
from hetero_mmoe.storage import files
from hetero_mmoe.storage.workdir import Workdir


@contextlib.contextmanager
def with_shared_counts(workdir: Workdir) -> Iterator[Workdir]:
    """Yields the workdir with counts in its store. They last as long as the block, and a later start sweeps up."""
    store, settings = workdir.store, (workdir.fitted, workdir.config.data.max_ids)
    if jax.process_count() == 1 or not workdir.fitted.has_counts or signature(*settings) in store.counts:
        yield workdir
        return
    folder = workdir.path / f"{files.PARTIAL}counts"

    def save() -> str:
        folder.mkdir()
        return json.dumps(LogCounts(store, *settings).save(folder))

    try:
        counts = ArrayFolder(folder, json.loads(cluster.by_leader(save))).read("counts")["values"]
        yield dataclasses.replace(workdir, store=dataclasses.replace(store, counts={signature(*settings): counts}))
    finally:
        if cluster.is_leader():
            files.remove(folder)
