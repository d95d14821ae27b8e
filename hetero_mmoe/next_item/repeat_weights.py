"""Fits the weights that raise or lower a user's own items, by the likelihood of validation rows.

Training rows would not do: the vectors have learned those very events, and would get too much credit.
"""

import numpy as np
from jaxtyping import Float, Float32
from scipy.optimize import minimize

from hetero_mmoe.data import own_items
from hetero_mmoe.next_item.ranks import Ranks

_MOST_ENTRIES, _PRIOR = 2**19, 0.5


def repeat_weights(ranks: Ranks) -> Float32[np.ndarray, " features"]:
    """Returns the w of p'(i) ~ p(i) exp(w . features(i)), where only a user's own items have features."""
    parts, rests, targets, chosen, histories = [], [], [], np.zeros(own_items.FEATURES + 1), 0
    for chunk in ranks.chunks(shuffled=True):
        scores, (own, numbers) = ranks.items.products(chunk.users), ranks.items.listed(chunk.own)
        features = ranks.items.own_entries(scores, chunk.own).features
        rests.append(np.maximum(1 - np.bincount(own.history, np.exp(features[:, -1]), len(scores)), 1e-6))
        targets.append(np.bincount(chunk.history, minlength=len(scores)))
        allowed = ~ranks.items.is_barred(own)
        features, history, keys = features[allowed], own.history[allowed], (own.history << 32 | numbers)[allowed]
        wanted = np.sort(chunk.history << 32 | chunk.targets)
        chosen += (np.searchsorted(wanted, keys, "right") - np.searchsorted(wanted, keys)) @ features
        parts.append((features, history + histories))
        histories += len(scores)
        if sum(len(history) for _, history in parts) > _MOST_ENTRIES:
            break
    features, history = map(np.concatenate, zip(*parts, strict=True))
    return _maximised(features.astype(float), history, np.concatenate(rests), np.concatenate(targets), chosen)


def _maximised(
    features: Float[np.ndarray, "entries F"],
    history: np.ndarray,
    rests: Float[np.ndarray, " histories"],
    targets: np.ndarray,
    chosen: Float[np.ndarray, " F"],
) -> Float32[np.ndarray, " F"]:
    """Returns the weights. `rests` is the probability of all other items, and `chosen` sums the targets' features."""

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = np.exp(np.minimum(features[:, -1] + features @ weights, 50))
        totals = rests + np.bincount(history, odds, len(rests))
        gradient = (odds * (targets / totals)[history]) @ features - chosen + 2 * _PRIOR * weights
        return targets @ np.log(totals) - chosen @ weights + _PRIOR * weights @ weights, gradient

    found = minimize(loss, np.zeros(len(chosen)), jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-7})
    return found.x.astype(np.float32)
