"""How each column of a new table differs from the training rows."""

from typing import NamedTuple

import numpy as np

from hetero_mmoe.campaign.categories import count_unseen
from hetero_mmoe.campaign.features import Feature, Values
from hetero_mmoe.selection.blocks import is_present

_MOST_MOVED = 0.25  # beyond chance


class Drift(NamedTuple):
    column: str
    moved: float  # the least share of its cells that would have to change level to match training
    is_alarming: bool
    remarks: list[str]


def drift(feature: Feature, values: Values, strays: int) -> Drift:
    tally = np.bincount(feature.levels.codes(values), minlength=feature.levels.size)
    moved, known = float(np.abs(tally / len(values) - feature.shares).sum() / 2), values[is_present(values)]
    counts = {
        "with a value that training never saw": 0,
        "empty, where training had none": tally[-1] * (not feature.shares[-1]),
    }
    if feature.is_category:
        counts["with a value that training never saw"] = count_unseen(feature, values)
    else:
        counts["outside the range of training"] = ((known < feature.knots[0]) | (known > feature.knots[-1])).sum()
        counts["with text that was read as a gap"] = strays
    is_all_new = 0 < len(known) == counts["with a value that training never saw"]
    is_alarming = is_all_new or moved > _MOST_MOVED + np.sqrt(len(feature.seen) / len(values)) / 2
    return Drift(
        feature.name, moved, bool(is_alarming), [f"{count:,} {what}" for what, count in counts.items() if count]
    )
