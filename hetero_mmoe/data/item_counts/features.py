"""Item counts as the input of a model: shares of the whole log's, which do not drift as it grows or speeds up.

Each half-life's estimate is smoothed towards that of the next longer one. So when no events arrive, and the short sums
decay to nothing, an item looks as if it had no trend. A model has met many such items, and takes no harm.

`describe_field` runs in two ways. For a log, each of its numbers is a NumPy array over all rows. For a request, Numba
compiles it, and each is a scalar. So it keeps to what both can do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Float32, Int64

from hetero_mmoe.data.item_counts.counts import Sums
from hetero_mmoe.data.item_counts.settings import HALF_LIVES, ItemCountSettings
from hetero_mmoe.tables.times import DAY, MINUTE

_PRIOR_TRAFFIC = 0.05  # a share's prior weighs as much as this part of the typical traffic
_PRIOR_EVENTS = 20  # the weight of a rate's prior
_OLD = 28 * DAY  # from then on, an item's age says no more
_SCALES = len(HALF_LIVES)


def count_features(settings: ItemCountSettings) -> int:
    """Returns the width of what `compute_features` gives."""
    return len(settings.fields) * _count_features_of_a_field(settings)


def compute_features(
    settings: ItemCountSettings, sums: Sums, compiled_loop: Callable[..., None] | None = None
) -> Float32[np.ndarray, "rows features"]:
    """A request passes `describe_rows` as its `compiled_loop`."""
    rows, fields = sums.ages.shape
    width = _count_features_of_a_field(settings)
    among = np.array([channel.among for channel in settings.channels], np.int64)
    constants = tuple(settings.typical), _list_prior_weights(settings), among
    if compiled_loop:
        features = np.empty((rows, fields, width), np.float32)
        compiled_loop(*sums, *constants, features)
        return features.reshape(rows, fields * width)

    columns = np.empty((width, rows, fields), np.float32)
    of_fields = sums.of_fields.transpose(2, 3, 0, 1)
    of_log = sums.of_log.transpose(1, 2, 0)[..., None]
    describe_field(of_fields, sums.ages, of_log, sums.log_age[:, None], *constants, columns)
    return columns.transpose(1, 2, 0).reshape(rows, fields * width)


def describe_rows(
    of_fields: Float32[np.ndarray, "rows fields channels scales"],
    ages: Int64[np.ndarray, "rows fields"],
    of_log: Float32[np.ndarray, "#rows channels scales"],
    log_age: Int64[np.ndarray, " #rows"],
    typical: tuple[float, ...],
    prior_weights: tuple[float, ...],
    among: Int64[np.ndarray, " further_channels"],
    features: Float32[np.ndarray, "rows fields features"],
) -> None:
    """Fills in the `features` one row at a time. It is in this file because Numba's cache watches only one."""
    for row in range(len(features)):
        moment = row % len(of_log)
        for field in range(features.shape[1]):
            describe_field(
                of_fields[row, field],
                ages[row, field],
                of_log[moment],
                log_age[moment],
                typical,
                prior_weights,
                among,
                features[row, field],
            )


def describe_field(
    sums: Float32[np.ndarray, "channels scales *rows"],
    age: Any,
    of_log: Float32[np.ndarray, "channels scales *#rows"],
    log_age: Any,
    typical: tuple[float, ...],
    prior_weights: tuple[float, ...],
    among: Int64[np.ndarray, " further_channels"],
    features: Float32[np.ndarray, "features *rows"],
) -> None:
    """Fills in the `features`. Stored weights multiply them, so their meaning and order must stay."""
    # The events that the item would have at typical traffic, and how far that is above its lifelong share.
    lifelong_share = shrink(sums[0, -1], of_log[0, -1], prior_weights[-1], 0.0)
    share = lifelong_share
    for scale in range(_SCALES - 1, -1, -1):
        if scale < _SCALES - 1:
            share = shrink(sums[0, scale], of_log[0, scale], prior_weights[scale], share)
        log_count = np.log1p(share * typical[scale])
        features[scale] = log_count / 2 - 1
        if scale < _SCALES - 1:
            features[_SCALES + scale] = 2 * (log_count - np.log1p(lifelong_share * typical[scale]))

    # Whether it has no event, and how new it is. What came in the first half of the log so far counts as old, since its
    # age would only tell for how long the log has run.
    is_new = (age >= 0) & (2 * age < log_age)
    features[2 * _SCALES - 1] = age < 0
    features[2 * _SCALES] = np.log(_OLD / np.minimum(np.maximum(age, MINUTE), _OLD)) / 3 * is_new

    # Its lifts: its cases over those that the log's rates would give it. That is 1 for an item with no events.
    for channel in range(1, len(sums)):
        trials = among[channel - 1]
        log_rate = (of_log[channel, -1] + 1) / (np.maximum(of_log[trials, -1], of_log[channel, -1]) + 2)
        prior_cases = np.maximum(_PRIOR_EVENTS * log_rate, 2)
        lift: Any = 1.0
        for scale in range(_SCALES - 1, -1, -1):
            log_cases = of_log[channel, scale]
            log_trials = np.maximum(of_log[trials, scale], log_cases)  # a late outcome outweighs its impression
            log_rate = shrink(log_cases, log_trials, _PRIOR_EVENTS, log_rate)
            cases = sums[channel, scale]
            lift = shrink(cases, np.maximum(sums[trials, scale], cases) * log_rate, prior_cases, lift)
            features[(channel + 1) * _SCALES + 1 + scale] = 3 * np.log(lift + 0.01)


def smooth_shares(
    settings: ItemCountSettings,
    counts: Float[np.ndarray, "*#shape scales"],
    totals: Float[np.ndarray, "*#shape scales"],
    least_prior: float = 0,
) -> Float[np.ndarray, "*shape scales"]:
    """Returns each count's share of the whole log's. It is linear in the counts. `least_prior` is in events."""
    prior_weights = _list_prior_weights(settings, least_prior)
    shares = []
    share = 0
    for scale in reversed(range(_SCALES)):
        share = shrink(counts[..., scale], totals[..., scale], prior_weights[scale], share)
        shares.append(share)
    return np.stack(shares[::-1], axis=-1)


def shrink(count: Any, total: Any, prior_weight: Any, prior: Any) -> Any:
    """Returns count / total, smoothed towards a prior."""
    return (count + prior_weight * prior) / (total + prior_weight)


def _list_prior_weights(settings: ItemCountSettings, least_prior: float = 0.0) -> tuple[float, ...]:
    return *[max(_PRIOR_TRAFFIC * typical, least_prior) for typical in settings.typical[:-1]], 1.0


def _count_features_of_a_field(settings: ItemCountSettings) -> int:
    return _SCALES * (2 + len(settings.channels)) + 1
