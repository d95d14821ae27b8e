"""Fits the weights of the repeat features, the transitions and the trend, which correct the dot products. See `Items`.

They are fitted on validation rows. The vectors have learned the training rows, and would get too much credit there.

Only the top of a list matters, so the fit is a softmax regression of the target among a shortlist of each history's
items. That shortlist depends on the weights. So a first round adds the items that they could raise to the top. The
repeat features and the trend change the top so much that a second round, on just the new top, orders it better.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int64
from scipy.optimize import minimize, minimize_scalar

from hetero_mmoe.next_item.past_items import REPEAT_FEATURES
from hetero_mmoe.next_item.ranks import Chunk, RankedRows
from hetero_mmoe.next_item.top_items import (
    TRAINED_TREND_WEIGHTS,
    Items,
    SparseFeatures,
    find_best,
    logsumexp,
    pad_weights,
)
from hetero_mmoe.next_item.transitions import STRENGTHS, Transitions

_TOP_ITEMS = 32  # on each shortlist
_MOST_ENTRIES = 2**18  # of all shortlists together. The histories are shuffled, and the rest are left out
_MOST_TOP_ENTRIES = 2**17  # in a second round, whose short lists take many more histories to fill
_L2 = 1.0  # on the change of the weights in a round
_LEAST_SCALE = 0.05  # of the scores so far, so that the vectors still order the items that have no features


class _Shortlists(NamedTuple):
    """An entry for each history and item, sorted by history."""

    history: Int64[np.ndarray, " entries"]
    features: Float[np.ndarray, "entries F"]  # of the transitions, the trend and the repeats, and last the score so far
    targets: Int64[np.ndarray, " entries"]  # how many rows follow this history with this item


def fit_corrections(rows: RankedRows, transitions: Transitions, with_repeat_features: bool) -> Items:
    """Returns the rows' items with fitted weights."""
    items = dataclasses.replace(
        rows.items,
        repeat_weights=np.zeros(REPEAT_FEATURES + 1, np.float32) if with_repeat_features else None,
        transitions=transitions,
        transition_weights=np.append(np.zeros(STRENGTHS), 1).astype(np.float32),
        trend_weights=TRAINED_TREND_WEIGHTS if rows.trends else None,
    )
    items = _fit_round(items, rows, top_only=False)
    if not (with_repeat_features or rows.trends):
        return items
    items = _fit_round(items, rows, top_only=True)
    return _calibrate(items, next(rows.iterate_chunks()))


def _fit_round(items: Items, rows: RankedRows, top_only: bool) -> Items:
    """Fits new score = scale * score + change . features, and returns the items with the weights that give that."""
    coefficients = _fit_softmax_regression(_gather_shortlists(items, rows, top_only))
    repeat_features = 0 if items.repeat_weights is None else len(items.repeat_weights)
    cuts = [STRENGTHS, -1 - repeat_features, -1]
    strength_change, trend_change, repeat_change, scale = np.split(coefficients, cuts)
    transition_weights = scale * items.transition_weights + np.append(strength_change, np.float32(0))
    items = dataclasses.replace(items, transition_weights=transition_weights)
    if items.trend_weights is not None:
        items.trend_weights = scale * pad_weights(items.trend_weights, len(trend_change)) + trend_change
    if items.repeat_weights is not None:
        items.repeat_weights = items.repeat_weights + repeat_change / transition_weights[-1]
    return items


def _gather_shortlists(items: Items, rows: RankedRows, top_only: bool) -> _Shortlists:
    parts = []
    histories = 0
    most_entries = _MOST_TOP_ENTRIES if top_only else _MOST_ENTRIES
    for chunk in rows.iterate_chunks():
        part = _make_shortlists(items, chunk, top_only)
        parts.append(part._replace(history=part.history + histories))
        histories += len(chunk.users)
        del chunk  # or its trend, which has a number for every item, would be held beside the next one
        if sum(len(part.history) for part in parts) > most_entries:
            break
    return _Shortlists(*map(np.concatenate, zip(*parts, strict=True)))


def _make_shortlists(items: Items, chunk: Chunk, top_only: bool) -> _Shortlists:
    """Leaves out the items that may not come, and the histories whose shortlist has no target."""
    groups = [items.find_transition_features(chunk.past)]
    if chunk.trend:
        groups += [chunk.trend.successors, chunk.trend.leaders]
    products = items.compute_products(chunk.users)
    if items.repeat_weights is not None:
        groups.append(items.find_repeat_features(products, chunk.past))
    scores = items.correct(products, chunk.past, chunk.trend)

    def flatten(history: np.ndarray, item: np.ndarray) -> Int64[np.ndarray, " entries"]:
        """Returns the positions in the flattened scores."""
        return np.ravel_multi_index((history, item), scores.shape).ravel()

    listed = [flatten(np.arange(len(scores))[:, None], find_best(scores, _TOP_ITEMS))]
    if not top_only:
        # These are the past items, if those have features: the many neighbours below would only blur their order.
        raised = groups[0] if items.repeat_weights is None else groups[-1]
        listed.append(flatten(raised.history, raised.item))
    entries = np.unique(np.concatenate(listed))
    entries = entries[scores.flat[entries] > -np.inf]

    wanted = np.sort(flatten(chunk.history, chunk.targets))
    targets = np.searchsorted(wanted, entries, side="right") - np.searchsorted(wanted, entries, side="left")
    history = entries // scores.shape[1]
    has_target = np.bincount(history, targets)[history] > 0
    entries = entries[has_target]

    def densify(group: SparseFeatures) -> Float[np.ndarray, "entries features"]:
        _, in_entries, in_group = np.intersect1d(
            entries, flatten(group.history, group.item), assume_unique=True, return_indices=True
        )
        features = np.zeros((len(entries), group.features.shape[1]))
        features[in_entries] = group.features[in_group]
        return features

    columns = [*map(densify, groups), scores.flat[entries]]
    if chunk.trend:
        columns.insert(1, chunk.trend.log_shares.flat[entries])
    features = np.column_stack(columns)
    return _Shortlists(history[has_target], features, targets[has_target])


def _fit_softmax_regression(shortlists: _Shortlists) -> Float32[np.ndarray, " F"]:
    """Returns the coefficients under which each history's targets are likeliest among its shortlist."""
    features = shortlists.features
    unchanged = np.append(np.zeros(features.shape[1] - 1), 1)
    if not len(features):
        return unchanged.astype(np.float32)
    _, first_entries, history = np.unique(shortlists.history, return_index=True, return_inverse=True)
    targets_of_history = np.bincount(history, shortlists.targets)
    features_of_targets = shortlists.targets @ features

    # Many features are nearly collinear, which takes L-BFGS hundreds of steps. So it searches in whitened coordinates.
    # The matrix is triangular, so that the last coordinate alone decides the scale, which has a bound.
    sizes = np.bincount(history)[:, None]
    deviations = features - (np.add.reduceat(features, first_entries) / sizes)[history]
    deviations *= np.sqrt(targets_of_history[:, None] / sizes)[history]
    curvature = deviations.T @ deviations + 2 * _L2 * np.eye(len(unchanged))
    to_change = np.linalg.inv(np.linalg.cholesky(curvature, upper=True))

    def compute_loss_and_gradient(whitened: np.ndarray) -> tuple[float, np.ndarray]:
        change = to_change @ whitened
        coefficients = unchanged + change
        logits = features @ coefficients
        largest = np.maximum.reduceat(logits, first_entries)
        odds = np.exp(logits - largest[history])
        totals = np.bincount(history, odds)
        loss = targets_of_history @ (np.log(totals) + largest) - features_of_targets @ coefficients
        expected_targets = odds * (targets_of_history / totals)[history]
        gradient = expected_targets @ features - features_of_targets
        return loss + _L2 * change @ change, (gradient + 2 * _L2 * change) @ to_change

    bounds = [(None, None)] * (len(unchanged) - 1) + [((_LEAST_SCALE - 1) / to_change[-1, -1], None)]
    start = np.zeros_like(unchanged)
    result = minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds, options={"ftol": 1e-7})
    return (unchanged + to_change @ result.x).astype(np.float32)


def _calibrate(items: Items, chunk: Chunk) -> Items:
    """Temperature scaling: makes the scores log probabilities among all items again. It changes no order."""
    assert items.transition_weights is not None
    scores = chunk.score(items)
    target_scores = scores[chunk.history, chunk.targets]
    may_come = target_scores > -np.inf

    def compute_loss(factor: float) -> float:
        losses = logsumexp(scores * np.float32(factor))[chunk.history] - factor * target_scores
        return losses[may_come].sum(dtype=float)

    factor = minimize_scalar(compute_loss, bounds=(0.5, 1 / _LEAST_SCALE), options={"xatol": 0.02}).x
    trend_weights = None if items.trend_weights is None else items.trend_weights * np.float32(factor)
    transition_weights = items.transition_weights * np.float32(factor)
    return dataclasses.replace(items, transition_weights=transition_weights, trend_weights=trend_weights)
