"""Fits the weights that raise the neighbours of a user's latest items, on validation rows.

Only the top of a list matters, so the likelihood is that of the choice among the best items and the neighbours. The
weights of the user's own items were fitted to the choice among all, and are corrected here.
"""

import dataclasses

import numpy as np
from jaxtyping import Float, Float32, Int64
from scipy.optimize import minimize, minimize_scalar

from hetero_mmoe.next_item.ranks import Chunk, Ranks
from hetero_mmoe.next_item.top_items import Items, best, log_totals
from hetero_mmoe.next_item.transitions import STRENGTHS

_BEST, _MOST_ENTRIES, _PRIOR, _LEAST_SCALE = 32, 2**18, 1.0, 0.05


def with_transition_weights(ranks: Ranks) -> Items:
    """Fits the w of score'(i) = w . [strengths(i), own features(i), score(i)]. The items have no such weights yet."""
    parts, histories = [], 0
    for chunk in ranks.chunks(shuffled=True):
        history, features, picks = _choices(ranks.items, chunk)
        parts.append((history + histories, features, picks))
        histories += len(chunk.users)
        if sum(len(part[0]) for part in parts) > _MOST_ENTRIES:
            break
    found, own = _maximised(*map(np.concatenate, zip(*parts, strict=True))), ranks.items.weights
    items = dataclasses.replace(ranks.items, transition_weights=(weights := np.r_[found[:STRENGTHS], found[-1]]))
    if own is not None:
        items.weights = own + found[STRENGTHS:-1] / found[-1]
        items.transition_weights = weights * _scale(items, next(ranks.chunks(shuffled=True)))
    return items


def _scale(items: Items, chunk: Chunk) -> np.float32:
    """Returns the factor that makes the scores log probabilities among all items again. It changes no order."""
    scores = items.scores(chunk.users, chunk.own)
    may_come = (chosen := scores[chunk.history, chunk.targets]) > -np.inf

    def loss(factor: float) -> float:
        return (log_totals(scores * np.float32(factor))[chunk.history] - factor * chosen)[may_come].sum(dtype=float)

    return np.float32(minimize_scalar(loss, bounds=(0.5, 1 / _LEAST_SCALE), options={"xatol": 0.02}).x)


def _choices(items: Items, chunk: Chunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the history and the features of each item to choose from, and how often it was chosen."""
    scores, entries = items.scores(chunk.users, chunk.own), [items.neighbours(chunk.own)]
    size = scores.shape[1]
    keys = np.unique(np.arange(len(scores))[:, None] * size + best(scores, _BEST))
    if items.weights is None:
        keys = np.union1d(keys, entries[0].history * size + entries[0].item)
    else:  # the top is the user's own items, and the many neighbours below it would only blur their order
        entries.append(items.own_entries(items.products(chunk.users), chunk.own))
    columns = []
    for own in entries:
        _, at, among = np.intersect1d(keys, own.history * size + own.item, return_indices=True)
        columns.append(np.zeros((len(keys), own.features.shape[1])))
        columns[-1][at] = own.features[among]
    features = np.column_stack([*columns, scores.ravel()[keys]])
    wanted, may_come = np.sort(chunk.history * size + chunk.targets), features[:, -1] > -np.inf
    picks = (np.searchsorted(wanted, keys, "right") - np.searchsorted(wanted, keys)) * may_come
    kept = may_come & (np.bincount(keys // size, picks) > 0)[keys // size]
    return keys[kept] // size, features[kept], picks[kept]


def _maximised(
    history: Int64[np.ndarray, " entries"],
    features: Float[np.ndarray, "entries F"],
    picks: Int64[np.ndarray, " entries"],
) -> Float32[np.ndarray, " F"]:
    unchanged = np.eye(features.shape[1])[-1]
    _, firsts, history = np.unique(history, return_index=True, return_inverse=True)
    targets, chosen = np.bincount(history, picks), picks @ features

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        top, change = np.maximum.reduceat(logits := features @ weights, firsts), weights - unchanged
        totals = np.bincount(history, odds := np.exp(logits - top[history]))
        gradient = (odds * (targets / totals)[history]) @ features - chosen + 2 * _PRIOR * change
        return targets @ (np.log(totals) + top) - chosen @ weights + _PRIOR * change @ change, gradient

    bounds = [(None, None)] * (len(unchanged) - 1) + [(_LEAST_SCALE, None)]
    found = minimize(loss, unchanged, jac=True, bounds=bounds, options={"ftol": 1e-7}).x if len(firsts) else unchanged
    return found.astype(np.float32)
