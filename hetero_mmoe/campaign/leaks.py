"""Whether a column gives away the outcome. A strong honest one shades from one class to the other; a leak jumps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.stats import hypergeom

from hetero_mmoe.selection.blocks import is_present

Flags = Bool[np.ndarray, " rows"]
Values = Float[np.ndarray, " rows"]
_FEWEST_ROWS, _LEAST_RATIO, _DOUBTFUL_RATIO, _PURE, _PERFECT_AUC, _CHANCE = 20, 50, 20, 0.995, 0.99, 1e-9


class Leak(NamedTuple):
    how: str
    is_sure: bool  # or else only suspect


def leak(values: Values, responds: Flags, folds: Int[np.ndarray, " rows"], is_category: bool) -> Leak | None:
    """Returns how the column gives the outcome away, if it does or may."""
    known, suspect = is_present(values), None
    distinct, level, counts = np.unique(np.where(known, values, np.inf), return_inverse=True, return_counts=True)
    are_ordered = not is_category and known.any() and len(distinct) > 2
    for own, (who, rest) in ((responds, ("responders", "others")), (~responds, ("others", "responders"))):
        groups, is_common = (
            [("It is filled in", known), ("It is empty", ~known)],
            own.mean() > (0.6 if own is responds else 0.4),
        )
        if are_ordered:
            groups += _sides(level, counts, known, own)
        else:
            groups.append(("It has certain values", _telling_levels(level, own, folds % 2 == 0)))
        for i, (words, group) in enumerate(groups):
            if (is_sure := _gives_away(group, own, is_common, by_gaps=i < 2)) is not None:
                how = f"{words} for {group[own].mean():.0%} of the {who}, and for {_share(group[~own])} of the {rest}."
                if is_sure:
                    return Leak(how, True)
                suspect = suspect or Leak(how, False)
    ranks, ones, zeros = (counts.cumsum() - counts / 2)[level], known & responds, known & ~responds
    if not are_ordered or min(ones.sum(), zeros.sum()) < _FEWEST_ROWS:
        return suspect
    auc = 0.5 + abs(ranks[ones].mean() - ranks[zeros].mean()) / known.sum()
    how = f"Its values alone sort responders from others, with an AUC of {auc:.3f}."
    return Leak(how, True) if auc >= _PERFECT_AUC else suspect


def _gives_away(group: Flags, own: Flags, is_common: bool, by_gaps: bool) -> bool | None:
    """Returns whether a group with much of a class and hardly anybody else is a sure leak, or None for no suspect.

    A group of the common class alone can be honest: nobody leaves a long contract. Gaps seldom are.
    """
    hits, misses = (group & own).sum(), (group & ~own).sum()
    reach, purity = hits / own.sum(), hits / max(hits + misses, 1)
    ratio = reach * (~own).sum() / (misses + 0.5)
    if ratio < _DOUBTFUL_RATIO or hypergeom.sf(hits - 1, len(own), own.sum(), hits + misses) > _CHANCE:
        return None
    if is_common:
        if reach < 0.7 or ratio < _LEAST_RATIO:
            return None
        return by_gaps or bool(own[~group].mean() < 0.2)
    is_telling = (
        (reach >= 0.5 and purity >= 0.8) or (reach >= 0.25 and purity >= 0.95) or (reach >= 0.1 and purity >= _PURE)
    )
    if is_telling and (ratio >= _LEAST_RATIO or (by_gaps and reach >= 0.5)):
        return True
    return False if reach >= 0.5 else None


def _telling_levels(level: Int[np.ndarray, " rows"], own: Flags, half: Flags) -> Flags:
    """Returns the rows whose level, in the other half of the rows, has next to nobody but this class."""

    def telling(rows: Flags) -> Flags:
        hits, misses = (np.bincount(level[rows & x], minlength=level.max() + 1) / x.sum() for x in (own, ~own))
        return (hits > _LEAST_RATIO / 2 * misses)[level]

    return np.where(half, telling(~half), telling(half))


def _sides(
    level: Int[np.ndarray, " rows"], counts: np.ndarray, known: Flags, own: Flags
) -> Iterator[tuple[str, Flags]]:
    """Yields the rows at and off a usual value such as 0, and an end of the column where the class stops dead."""
    counts = counts[: len(counts) - (not known.all())]
    if counts[usual := counts.argmax()] >= 0.3 * known.sum():
        yield "It has its usual value", level == usual
        yield "It is off its usual value", known & (level != usual)
    hits = np.bincount(level, own)[: len(counts)]
    for words, step in (("It is below a threshold", 1), ("It is above a threshold", -1)):
        rows, found = counts[::step].cumsum(), hits[::step].cumsum()
        end = int(np.argmax(found - (rows - found) / (1 - _PURE) / 4))
        beyond = min(np.searchsorted(rows, rows[end] + max(rows[end] / 5, _FEWEST_ROWS)), len(rows) - 1)
        if found[end] >= own.sum() / 2 and found[beyond] - found[end] < (rows[beyond] - rows[end]) / 2:
            yield words, known & (step * level <= step * np.arange(len(counts))[::step][end])


def _share(flags: Flags) -> str:
    return f"{flags.mean():.1%}" if flags.any() else "none"
