"""The local engine: blocks in memory or in a scratch file, and a thread for each core."""

import functools
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from threadpoolctl import ThreadpoolController

from hetero_mmoe.cores import prefetched, usable_cores
from hetero_mmoe.selection.blocks import TARGET, Block, Counts, Result, add, value_counts
from hetero_mmoe.storage import files

MEMORY_BYTES = 1 << 27
_GROUP_COLUMNS, _GROUP_CELLS = 16, 1 << 22
_libraries = functools.cache(ThreadpoolController)


class LocalBlocks:
    """Blocks on this machine. With `spill`, those beyond `MEMORY_BYTES` go to an unnamed temporary file."""

    def __init__(self, blocks: Iterable[Block], spill: bool) -> None:
        self._spill, self._rows = spill, 0
        self._scratch: IO[bytes] | None = None
        self._loaders: list[Callable[[], Block]] = []
        held = 0
        for block in blocks:
            held, self._rows = held + block.values.nbytes, self._rows + len(block.ids)
            spills = spill and held > MEMORY_BYTES and block.values.size
            self._loaders.append(self._spilled(block) if spills else functools.partial(Block._make, block))
        self.in_memory = self._scratch is None

    def reduce(self, statistic: Callable[[Block], Result], merge: Callable[[Result, Result], Result] = add) -> Result:
        return functools.reduce(merge, _in_threads(lambda load: statistic(load()), self._loaders))

    def map(self, change: Callable[[Block], Block]) -> "LocalBlocks":
        return LocalBlocks(_in_threads(lambda load: change(load()), self._loaders), self._spill)

    def by_column(self, columns: Sequence[int], summary: Callable[[int, Counts], Result]) -> dict[int, Result]:
        def summarise(group: list[int]) -> list[tuple[int, Result]]:
            parts = [load().columns(group) for load in self._loaders]
            whole = (np.concatenate([part[i] for part in parts]) for i in range(len(group)))
            return [(column, summary(column, value_counts(x))) for column, x in zip(group, whole, strict=True)]

        features = [column for column in columns if column != TARGET]
        size = min(max(_GROUP_CELLS // max(self._rows, 1), 1), _GROUP_COLUMNS)
        groups = [features[at : at + size] for at in range(0, len(features), size)] + [[TARGET]] * (TARGET in columns)
        return dict(item for done in _in_threads(summarise, groups) for item in done)

    def _spilled(self, block: Block) -> Callable[[], Block]:
        """Writes a block to the file, and returns a function that maps it. Its pages then never add up in memory."""
        if self._scratch is None:
            self._scratch = tempfile.TemporaryFile(dir=files.find_cache_root())  # noqa: SIM115
            weakref.finalize(self, self._scratch.close)
        file, values, rest = self._scratch, np.ascontiguousarray(block.values), block[1:]
        start = file.seek(file.tell() + -file.tell() % mmap.ALLOCATIONGRANULARITY)
        file.write(values.data)
        file.flush()
        size, dtype, shape = values.nbytes, values.dtype, values.shape

        def load() -> Block:
            mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
            return Block._make((np.frombuffer(mapped, dtype).reshape(shape), *rest))

        return load


def _in_threads(work: Callable[[Any], Result], items: Sequence[Any]) -> Iterator[Result]:
    """Yields `work` of each item, with a thread on each core. Matrix products may not start more threads."""
    if len(items) == 1:
        yield work(items[0])
        return
    with _libraries().limit(limits=1, user_api="blas"):
        yield from prefetched(work, items, usable_cores())
