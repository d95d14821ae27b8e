"""Recognises learned rows in a log with no time, after some of their columns were renamed, rounded or recomputed.

The columns are dealt into a few groups, and a row keeps a hash of each. Rows that agree in some groups are copies if
their outcomes agree too, far beyond chance.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, UInt32

from hetero_mmoe.data.event_keys import Keys, mixed

GROUPS = 6  # the first is the user's
_OF_IDS = (1, 2, 3)
_OF_OTHERS = (4, 5)  # apart from the ids, since all numbers may be computed again at once
_DISTINCT = 0.5  # the least share of distinct keys at which outcomes can show copies
_FEWEST_DISAGREEMENTS = 8  # by chance. Fewer may fail to happen by luck


class Grouped(NamedTuple):
    hashes: UInt32[np.ndarray, "rows groups"]
    outcomes: Float32[np.ndarray, " rows"]


def deal_into_groups(kinds: Mapping[str, str]) -> dict[str, int]:
    """Returns the group of each feature."""
    of_ids = itertools.cycle(_OF_IDS)
    of_others = itertools.cycle(_OF_OTHERS)
    return {name: next(of_ids if kind == "id" else of_others) for name, kind in kinds.items()}


def find_altered_copies(learned: Grouped, new: Grouped) -> Bool[np.ndarray, " rows"]:
    """Returns which new rows may be learned ones. It tries the most groups first, and sets aside what those match."""
    is_copy = np.zeros(len(new.outcomes), bool)
    is_matched = np.zeros(len(learned.outcomes), bool)
    for groups in _list_subsets(learned):
        old_keys = _keys(learned, groups)[~is_matched]
        new_keys = _keys(new, groups)
        is_seen = ~is_copy & np.isin(new_keys, old_keys)
        if is_seen.any() and _agree(old_keys, learned.outcomes[~is_matched], new_keys[is_seen], new.outcomes[is_seen]):
            is_copy |= is_seen
            is_matched[~is_matched] = np.isin(old_keys, new_keys[is_seen])
    return is_copy


def _list_subsets(learned: Grouped) -> Iterator[list[int]]:
    """Yields the sets of groups that tell the learned rows apart well enough, the largest first."""
    varying = np.flatnonzero((learned.hashes != learned.hashes[:1]).any(axis=0)).tolist()
    for size in range(len(varying), 0, -1):
        for groups in map(list, itertools.combinations(varying, size)):
            if len(np.unique(_keys(learned, groups))) >= _DISTINCT * len(learned.outcomes):
                yield groups


def _keys(rows: Grouped, groups: list[int]) -> Keys:
    return mixed(rows.hashes[:, group].astype(np.uint64) for group in groups)


def _agree(old_keys: Keys, old_outcomes: np.ndarray, new_keys: Keys, new_outcomes: np.ndarray) -> bool:
    """Returns whether the new rows have their keys' learned outcomes far more often than shuffled ones."""
    labelled = mixed([new_keys, new_outcomes])
    shuffled = np.random.default_rng(0).permutation(old_outcomes)
    differ = np.count_nonzero(~np.isin(labelled, mixed([old_keys, old_outcomes])))
    differ_by_chance = np.count_nonzero(~np.isin(labelled, mixed([old_keys, shuffled])))
    return bool(differ_by_chance >= _FEWEST_DISAGREEMENTS and differ <= differ_by_chance / 4)
