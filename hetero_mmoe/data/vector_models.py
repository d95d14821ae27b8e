"""Notices that a newer side table's vectors come from another text model than those that a ranker has learned.

The vectors themselves tell, so it holds whatever has copied or converted the table since `embed` wrote it.
"""

from collections.abc import Mapping

import numpy as np

from hetero_mmoe.data.arrays import Columns, Pool
from hetero_mmoe.data.description import Description
from hetero_mmoe.errors import InputError

EMBED_SUFFIX = "_vector"
_FEWEST_KEYS = 3
_MOST_KEYS = 1000
_FAR = 0.6  # of a vector's length. Adding a word to a text moves its vector by less, and another model by more
_MOST_MOVED = 0.9


def check_same_text_model(
    description: Description, path: str, before: Columns, now: Columns, pools: Mapping[str, Pool]
) -> None:
    """Compares two copies of a side table. Only columns named as `embed` does count: others may change every day."""
    for name, kind in description.kinds.items():
        slot = description.slot(name)
        if kind != "vector" or not name.endswith(EMBED_SUFFIX) or slot not in before:
            continue
        old, new = (pools[slot].take(cells, pools[slot].longest) for cells in _shared_cells(before, now, slot))
        has_moved = np.linalg.norm(new - old, axis=1) > _FAR * np.linalg.norm(old, axis=1)
        if len(has_moved) >= _FEWEST_KEYS and has_moved.mean() > _MOST_MOVED:
            raise InputError(
                f"{path} has quite other {name!r} than the model's copy, for {has_moved.sum():,} of {len(has_moved):,} "
                "keys that were compared. Vectors from another text model would be misread. Run `embed` with the "
                "--model and the columns that made the first copy, or train anew on this one."
            )


def _shared_cells(before: Columns, now: Columns, slot: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cells of some keys that have a vector in both copies: of each key's latest version, if dated."""
    old_rows, new_rows = (np.flatnonzero(side[slot])[::-1] for side in (before, now))
    _, in_old, in_new = np.intersect1d(before["key"][old_rows], now["key"][new_rows], return_indices=True)
    return before[slot][old_rows[in_old[:_MOST_KEYS]]], now[slot][new_rows[in_new[:_MOST_KEYS]]]
