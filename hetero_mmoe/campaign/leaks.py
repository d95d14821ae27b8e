"""Whether a column gives away the outcome. A strong honest one shades from one class to the other; a leak jumps."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from hetero_mmoe.selection.blocks import is_present

Flags = Bool[np.ndarray, " rows"]
Values = Float[np.ndarray, " rows"]
_FEWEST_ROWS, _LEAST_RATIO, _PURE, _PERFECT_AUC = 20, 50, 0.995, 0.99


def leak(values: Values, responds: Flags, folds: Int[np.ndarray, " rows"], is_category: bool) -> str | None:
    """Returns how the column gives the outcome away, if it does."""
    known = is_present(values)
    distinct, level, counts = np.unique(np.where(known, values, np.inf), return_inverse=True, return_counts=True)
    are_ordered = not is_category and known.any() and len(distinct) > 2
    for own, (who, rest) in ((responds, ("responders", "others")), (~responds, ("others", "responders"))):
        groups = [("It is filled in", known), ("It is empty", ~known)]
        if are_ordered:
            groups += _sides(level, counts, known, own)
        else:
            groups.append(("It has certain values", _telling_levels(level, own, folds % 2 == 0)))
        for words, group in groups:
            if _gives_away(group, own, own.mean() > (0.6 if own is responds else 0.4)):
                return f"{words} for {group[own].mean():.0%} of the {who}, and for {_share(group[~own])} of the {rest}."
    ranks, ones, zeros = (counts.cumsum() - counts / 2)[level], known & responds, known & ~responds
    if not are_ordered or min(ones.sum(), zeros.sum()) < _FEWEST_ROWS:
        return None
    auc = 0.5 + abs(ranks[ones].mean() - ranks[zeros].mean()) / known.sum()
    return f"Its values alone sort responders from others, with an AUC of {auc:.3f}." if auc >= _PERFECT_AUC else None


def _gives_away(group: Flags, own: Flags, is_common: bool) -> bool:
    """Whether the group has most of a class and hardly anybody else, or a tenth of a rarer class and nobody else."""
    hits, misses = (group & own).sum(), (group & ~own).sum()
    reach, purity = hits / own.sum(), hits / max(hits + misses, 1)
    if hits < _FEWEST_ROWS or reach < _LEAST_RATIO * (misses + 0.5) / (~own).sum():
        return False
    return bool(reach >= 0.7 if is_common else (reach >= 0.5 and purity >= 0.8) or (reach >= 0.1 and purity >= _PURE))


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
