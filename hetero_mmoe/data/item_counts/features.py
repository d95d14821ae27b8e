"""Item counts as the input of a model: shares of the whole log's, which do not drift as it grows or speeds up.

Each half-life's estimate is smoothed towards that of the next longer one. So when no events arrive, and the short sums
decay to nothing, an item looks as if it had no trend. A model has met many such items, and takes no harm.
"""

import numpy as np
from jaxtyping import Float, Float32

from hetero_mmoe.data.item_counts.counts import Sums
from hetero_mmoe.data.item_counts.settings import HALF_LIVES, ItemCountSettings
from hetero_mmoe.tables.times import DAY, MINUTE

_PRIOR_TRAFFIC = 0.05  # a share's prior weighs as much as this part of the typical traffic
_PRIOR_EVENTS = 20  # the weight of a rate's prior
_OLD = 28 * DAY  # from then on, an item's age says no more


def count_features(settings: ItemCountSettings) -> int:
    """Returns the width of what `compute_features` gives."""
    return len(settings.fields) * (len(HALF_LIVES) * (2 + len(settings.channels)) + 1)


def compute_features(settings: ItemCountSettings, sums: Sums) -> Float32[np.ndarray, "rows features"]:
    """Stored weights multiply these columns, so their meaning and order must stay."""
    typical = np.array(settings.typical, np.float32)[None, None]
    shares = smooth_shares(settings, sums.of_fields[:, :, 0], sums.of_log[:, None, 0])
    # The events that the item would have at typical traffic, and how far that is above its lifelong share.
    log_counts = np.log1p(shares * typical)
    surprises = log_counts - np.log1p(shares[..., -1:] * typical)
    columns = [log_counts / 2 - 1, 2 * surprises[..., :-1], *_describe_ages(sums)]

    if settings.channels:
        columns.append(3 * np.log(_compute_lifts(settings, sums) + 0.01).reshape(*shares.shape[:2], -1))
    return np.concatenate(columns, axis=-1, dtype=np.float32).reshape(len(shares), -1)


def _compute_lifts(settings: ItemCountSettings, sums: Sums) -> Float[np.ndarray, "rows fields further_channels scales"]:
    """Returns an item's cases over those that the log's rates would give it. That is 1 for an item with no events."""
    among = [channel.among for channel in settings.channels]
    log_cases = sums.of_log[:, None, 1:]
    log_trials = np.maximum(sums.of_log[:, None, among], log_cases)  # a late outcome outweighs its impression
    lifelong_rate = (log_cases[..., -1] + 1) / (log_trials[..., -1] + 2)
    log_rates = _smooth(log_cases, log_trials, [_PRIOR_EVENTS] * len(HALF_LIVES), lifelong_rate)

    cases = sums.of_fields[:, :, 1:]
    expected = np.maximum(sums.of_fields.take(among, axis=2), cases) * log_rates
    prior_cases = np.maximum(_PRIOR_EVENTS * lifelong_rate, 2)
    return _smooth(cases, expected, [prior_cases] * len(HALF_LIVES), 1)


def smooth_shares(
    settings: ItemCountSettings,
    counts: Float[np.ndarray, "*#shape scales"],
    totals: Float[np.ndarray, "*#shape scales"],
    least_prior: float = 0,
) -> Float[np.ndarray, "*shape scales"]:
    """Returns each count's share of the whole log's. It is linear in the counts. `least_prior` is in events."""
    weights = [max(_PRIOR_TRAFFIC * typical, least_prior) for typical in settings.typical[:-1]]
    return _smooth(counts, totals, [*weights, 1.0], 0)


def _smooth(counts: np.ndarray, totals: np.ndarray, prior_weights: list, longest_prior: np.ndarray | int) -> np.ndarray:
    """Returns counts / totals for each half-life, with the next longer one's as its prior."""
    ratios = []
    prior = longest_prior
    for scale in reversed(range(len(HALF_LIVES))):
        prior = (counts[..., scale] + prior_weights[scale] * prior) / (totals[..., scale] + prior_weights[scale])
        ratios.append(prior)
    return np.stack(ratios[::-1], axis=-1)


def _describe_ages(sums: Sums) -> list[Float[np.ndarray, "rows fields 1"]]:
    """Returns whether an item has no event, and how new it is.

    What came in the first half of the log so far counts as old. Its age would only tell for how long the log has run.
    """
    ages = sums.ages[..., None]
    is_new = (ages >= 0) & (2 * ages < sums.log_age[:, None, None])
    newness = np.log(_OLD / ages.clip(MINUTE, _OLD)) / 3
    return [ages < 0, newness * is_new]
