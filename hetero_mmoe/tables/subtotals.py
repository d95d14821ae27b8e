"""Finds subtotals among some likely rows, by their holding the sums of the rows next to them."""

import numpy as np
from jaxtyping import Bool, Float

Flags = Bool[np.ndarray, " rows"]
Numbers = Float[np.ndarray, "columns rows"]

TOLERANCE = 1e-3  # of a sum whose terms were rounded
_PATIENCE = 10  # how many more misses than matches end the search


def find_subtotals(values: Numbers, is_likely: Flags, are_captioned: bool, is_partial: bool) -> Flags:
    """Returns the subtotals, whether they stand below their groups or above them.

    Args:
        values: The table's numbers, with 0 for a gap.
        is_likely: The rows to test. Unless half of them are subtotals, none is: one alone may match by chance.
        are_captioned: Whether they say Total. Then a sum in one column is enough.
        is_partial: Whether the table may go on beyond these rows, so that a group at an end is cut.
    """
    if is_likely.sum() < 2:
        return np.zeros(len(is_likely), bool)
    below = _find_below_groups(values, is_likely, are_captioned, is_partial)
    above = _find_below_groups(values[:, ::-1], is_likely[::-1], are_captioned, is_partial)[::-1]
    return below if below.sum() >= above.sum() else above


def _find_below_groups(values: Numbers, is_likely: Flags, are_captioned: bool, is_partial: bool) -> Flags:
    """A group starts after the last subtotal. One of a higher level starts after an earlier subtotal."""
    rows = np.flatnonzero(is_likely).tolist()
    is_subtotal = np.zeros(len(is_likely), bool)
    running = np.zeros(len(values))  # the sums of the ordinary rows so far
    at_starts = [running]  # and what they were wherever a group may start
    start = done = groups = misses = 0
    for row in rows:
        running = running + values[:, done:row].sum(axis=1)
        done = row + 1
        cells = values[:, row]
        sums = running - at_starts[-1]
        if _holds_a_sum(cells, sums[None], are_captioned):
            is_subtotal[row] = True
            groups += row - start >= 2
        elif _holds_a_sum(cells, running[None] - np.array(at_starts), are_captioned):
            is_subtotal[row] = True
        elif is_partial and (row == rows[0] or row == start):
            least = sums if row == rows[0] else values[:, row - 1]
            is_subtotal[row] = (cells > least).sum() > np.count_nonzero(cells) / 2
        if not is_subtotal[row]:
            running = running + cells
            misses += 1
            if misses > groups + _PATIENCE:
                break
        if is_subtotal[row] or row == rows[0]:
            at_starts.append(running)
            start = row + 1
    return is_subtotal & (groups >= 2 and 2 * is_subtotal.sum() >= len(rows))


def _holds_a_sum(
    cells: Float[np.ndarray, " columns"], sums: Float[np.ndarray, "groups columns"], is_captioned: bool
) -> bool:
    matches = (np.abs(cells[None] - sums) <= TOLERANCE * np.abs(sums)) & (np.abs(sums) > 1)
    needed = 1 if is_captioned else max(np.count_nonzero(cells) / 3, 2)
    return bool(matches.sum(axis=1).max() >= needed)
