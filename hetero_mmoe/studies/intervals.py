"""The interval of a difference between two variants, over both the seeds and the users that were drawn.

    half-width^2 = (t * standard error over seeds)^2 + (t * standard error over users)^2

Each source has the t of its own degrees of freedom (Banerjee's interval). With three seeds, that keeps
the coverage that pooling them into one t would lose. A few seeds can agree by luck, so the interval is never
narrower than that of the users alone.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

_POWER = 0.8
_LEAST_DEFINED = 0.95  # of the resamples


class Measured(NamedTuple):
    """One metric of one variant."""

    seeds: tuple[int, ...]
    values: Float[np.ndarray, " seeds"]
    resampled: Float[np.ndarray, "seeds resamples"]

    def of(self, seeds: Collection[int]) -> "Measured":
        at = [i for i, seed in enumerate(self.seeds) if seed in seeds]
        return Measured(tuple(self.seeds[i] for i in at), self.values[at], self.resampled[at])


class Interval(NamedTuple):
    low: float
    high: float
    detectable: float  # a true difference of this size gives an interval without zero 4 times in 5


def interval(variant: Measured, against: Measured, users: int, level: float = 0.95) -> Interval | None:
    """Returns the interval of the mean difference, paired by seed. None if the seeds or the users are too few."""
    differences, drawn = variant.values - against.values, variant.resampled - against.resampled
    seeds, defined = len(differences), np.isfinite(drawn).all(axis=0)
    if min(seeds, users) < 2 or defined.mean() < _LEAST_DEFINED:
        return None
    covariances = np.cov(drawn[:, defined])
    # Between two seeds, because how one seed happens to suit these users is in the spread of the seeds already.
    of_users = covariances[np.triu_indices(seeds, 1)].mean()
    both, users_alone = [differences.var(ddof=1) / seeds, max(of_users, 0)], [0, covariances.mean()]
    variances, freedoms = np.array([both, users_alone]), [seeds - 1, users - 1]
    critical = stdtrit(freedoms, (1 + level) / 2)
    half, detectable = (np.sqrt(max(variances @ t**2)) for t in (critical, critical + stdtrit(freedoms, _POWER)))
    return Interval(float(differences.mean() - half), float(differences.mean() + half), float(detectable))
