"""Whether a column's steps from row to row follow the row's own label, as those of a running total do."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Shaped

from hetero_mmoe.leaks.columns import Column, Flags, Leak, Values

_FEWEST_STEPS = 20


def find_running_statistics(
    columns: Mapping[str, Column],
    labels: Sequence[tuple[str, Values]],
    key_name: str,
    keys: Shaped[np.ndarray, " rows"],
) -> dict[str, Leak]:
    """Returns, by name, the totals that include the row's own label, and the rates that leave only that label out.

    The rows are sorted by key, and then by time. A total of the earlier rows follows the label before, and passes.
    """
    found = {}
    for label_name, outcomes in labels:
        rows = np.flatnonzero(~np.isnan(outcomes))
        is_same_key = keys[rows[1:]] == keys[rows[:-1]]
        earlier = rows[:-1][is_same_key]
        later = rows[1:][is_same_key]
        was_positive = outcomes[earlier] > 0
        is_positive = outcomes[later] > 0
        for name, (values, is_category) in columns.items():
            if is_category:
                continue
            rises = values[later] > values[earlier]
            moves = rises | (values[later] < values[earlier])
            if _happens_only(rises, is_positive & ~was_positive, never=~is_positive):
                how = f"Among the rows of one {key_name!r}, it rises only at those with {label_name}"
                found[name] = Leak(f"{how}, so it counts the row's own label.", True)
            elif _happens_only(moves, is_positive != was_positive, never=outcomes[later] == outcomes[earlier]):
                how = f"Among the rows of one {key_name!r}, it changes only where {label_name} does"
                found[name] = Leak(f"{how}, as a rate that leaves out the row's own label would.", True)
    return found


def _happens_only(happens: Flags, mostly: Flags, never: Flags) -> bool:
    if min(mostly.sum(), never.sum()) < _FEWEST_STEPS:
        return False
    return bool(happens[mostly].mean() >= 0.9 and happens[never].sum() <= 0.01 * happens[mostly].sum())
