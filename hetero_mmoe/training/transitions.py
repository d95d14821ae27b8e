"""Fits the weights that raise the neighbours of a user's latest items, on validation rows.

Only the top of a list matters, so the likelihood is that of the choice among the best items and the neighbours.
"""

import numpy as np
from jaxtyping import Float, Float32, Int64
from scipy.optimize import minimize

from hetero_mmoe.inference.item_ranks import Chunk, Ranks
from hetero_mmoe.inference.top_items import Items, best

_BEST, _MOST_ENTRIES, _PRIOR, _LEAST_SCALE = 32, 2**18, 1.0, 0.05


def transition_weights(ranks: Ranks) -> Float32[np.ndarray, " features"]:
    """Returns the w of score'(i) = w . [strengths(i), score(i)]. The items must have no such weights yet."""
    parts, histories = [], 0
    for chunk in ranks.chunks(shuffled=True):
        history, features, picks = _choices(ranks.items, chunk)
        parts.append((history + histories, features, picks))
        histories += len(chunk.users)
        if sum(len(part[0]) for part in parts) > _MOST_ENTRIES:
            break
    return _maximised(*map(np.concatenate, zip(*parts, strict=True)))


def _choices(items: Items, chunk: Chunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the history and the features of each item to choose from, and how often it was chosen."""
    scores, neighbours = items.scores(chunk.users, chunk.own), items.neighbours(chunk.own)
    size = scores.shape[1]
    related, top = neighbours.history * size + neighbours.item, best(scores, _BEST)
    keys = np.union1d(related, np.arange(len(top))[:, None] * size + top)
    features = np.zeros((len(keys), neighbours.features.shape[1] + 1))
    features[np.searchsorted(keys, related), :-1], features[:, -1] = neighbours.features, scores.ravel()[keys]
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
