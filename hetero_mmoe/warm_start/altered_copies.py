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
_GROUPS_OF_IDS = (1, 2, 3)
_GROUPS_OF_OTHERS = (4, 5)  # apart from the ids, since all numbers may be computed again at once
_DISTINCT_SHARE = 0.5  # the least share of distinct keys at which outcomes can show copies
_FEWEST_DISAGREEMENTS = 8  # that chance would give. With fewer, it may be luck that there are none


class GroupedRows(NamedTuple):
    hashes: UInt32[np.ndarray, "rows groups"]
    outcomes: Float32[np.ndarray, " rows"]


def deal_into_groups(kinds: Mapping[str, str]) -> dict[str, int]:
    """Returns the group of each feature."""
    of_ids = itertools.cycle(_GROUPS_OF_IDS)
    of_others = itertools.cycle(_GROUPS_OF_OTHERS)
    return {name: next(of_ids if kind == "id" else of_others) for name, kind in kinds.items()}


def find_altered_copies(learned: GroupedRows, new: GroupedRows) -> Bool[np.ndarray, " rows"]:
    """Returns which new rows may be learned ones. It tries the most groups first, and sets aside what those match."""
    is_copy = np.zeros(len(new.outcomes), bool)
    is_matched = np.zeros(len(learned.outcomes), bool)
    for groups in _list_telling_groups(learned):
        learned_keys = _hash_groups(learned, groups)[~is_matched]
        new_keys = _hash_groups(new, groups)
        is_seen = ~is_copy & np.isin(new_keys, learned_keys)
        if not is_seen.any():
            continue
        if _outcomes_agree(learned_keys, learned.outcomes[~is_matched], new_keys[is_seen], new.outcomes[is_seen]):
            is_copy |= is_seen
            is_matched[~is_matched] = np.isin(learned_keys, new_keys[is_seen])
    return is_copy


def _list_telling_groups(learned: GroupedRows) -> Iterator[list[int]]:
    """Yields the sets of groups that tell the learned rows apart well enough, the largest first."""
    varying = np.flatnonzero((learned.hashes != learned.hashes[:1]).any(axis=0)).tolist()
    for size in range(len(varying), 0, -1):
        for groups in map(list, itertools.combinations(varying, size)):
            if len(np.unique(_hash_groups(learned, groups))) >= _DISTINCT_SHARE * len(learned.outcomes):
                yield groups


def _hash_groups(rows: GroupedRows, groups: list[int]) -> Keys:
    return mixed(rows.hashes[:, group].astype(np.uint64) for group in groups)


def _outcomes_agree(learned_keys: Keys, learned_outcomes: np.ndarray, new_keys: Keys, new_outcomes: np.ndarray) -> bool:
    """Returns whether the new rows have their keys' learned outcomes far more often than shuffled ones."""
    labelled = mixed([new_keys, new_outcomes])
    shuffled = np.random.default_rng(0).permutation(learned_outcomes)
    differ = np.count_nonzero(~np.isin(labelled, mixed([learned_keys, learned_outcomes])))
    differ_by_chance = np.count_nonzero(~np.isin(labelled, mixed([learned_keys, shuffled])))
    return bool(differ_by_chance >= _FEWEST_DISAGREEMENTS and differ <= differ_by_chance / 4)
