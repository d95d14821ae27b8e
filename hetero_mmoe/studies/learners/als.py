"""Logistic matrix factorisation of users by items, fitted by alternating Newton steps. It reads no other field."""

import numpy as np
from jaxtyping import Float, Int, UInt64
from scipy import sparse
from scipy.special import expit

from hetero_mmoe import metrics
from hetero_mmoe.data.store import SPLITS, Store
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.scoring.task_metrics import find_counted_rows
from hetero_mmoe.studies.experiment import Variant
from hetero_mmoe.studies.learners import Learned, Named, trained_tasks
from hetero_mmoe.studies.runs import Run

DEFAULTS = {"rank": 8, "l2": 5.0, "passes": 20}
_BIAS_L2, _INITIAL_SCALE = 1.0, 0.1
Factors = Float[np.ndarray, "ids bias_and_rank"]
Numbered = Int[np.ndarray, " rows"]


def tasks(variant: Variant, store: Store) -> list[str]:
    if not (store.description.user and store.manifest["item"]):
        raise InputError(f"Variant {variant.name!r} needs a description with `user` and `item`.")
    if not all(store.description.tasks[i].is_binary for i in trained_tasks(variant.config, store).values()):
        raise InputError(f"Variant {variant.name!r} takes only binary tasks. Give the others a weight of 0.")
    for key, value in variant.options.items():
        check_choice(f"An option of variant {variant.name!r}", key, DEFAULTS)
        if not isinstance(value, int | type(DEFAULTS[key])) or value <= 0:
            raise InputError(f"Variant {variant.name!r}: {key} must be a positive number, such as {DEFAULTS[key]}.")
    return list(trained_tasks(variant.config, store))


def learn(run: Run, store: Store) -> Learned:
    item = store.description.slot(store.manifest["item"])
    users, items = (_numbered(store.impressions[column]) for column in ("user", item))
    scores = {split: Named() for split in store.evaluated_splits}
    for name, task in trained_tasks(run.config, store).items():
        best = expit(_best_logits(run, store, task, users, items))
        for split, named in scores.items():
            named[name] = task, best[store.rows(split)]
    return Learned(scores, {})


def _numbered(ids: UInt64[np.ndarray, " rows"]) -> Numbered:
    return np.unique(ids, return_inverse=True)[1]


def _best_logits(run: Run, store: Store, task: int, users: Numbered, items: Numbered) -> Float[np.ndarray, " rows"]:
    """The logits of all rows, after the pass with the lowest validation loss."""
    options, random = DEFAULTS | run.variant.options, np.random.default_rng(run.seed)
    labels, weights = store.impressions["labels"][:, task], store.impressions["weight"]
    train, valid = (
        rows.start + np.flatnonzero(find_counted_rows(store, rows)[:, task]) for rows in map(store.rows, SPLITS[:2])
    )
    ids, rank = (users, items), int(options["rank"])
    factors = [random.normal(0, _INITIAL_SCALE, (side.max() + 1, 1 + rank)) for side in ids]
    pull, best = np.r_[_BIAS_L2, np.full(rank, options["l2"])], (np.inf, logits := np.zeros(len(labels)))
    for _ in range(int(options["passes"])):
        for own, other in ((0, 1), (1, 0)):
            pairs, chance = (ids[own][train], ids[other][train]), expit(logits[train])
            shape = len(factors[own]), len(factors[other])
            slopes = sparse.csr_array((weights[train] * (chance - labels[train]), pairs), shape)
            curvatures = sparse.csr_array((weights[train] * chance * (1 - chance), pairs), shape)
            factors[own] = _newton_step(factors[own], factors[other], slopes, curvatures, pull)
            of_user, of_item = factors[0][users], factors[1][items]
            logits = of_user[:, 0] + of_item[:, 0] + (of_user[:, 1:] * of_item[:, 1:]).sum(axis=1)
        loss = metrics.logloss(labels[valid], expit(logits[valid]), weights[valid]) or 0
        best = (loss, logits) if loss <= best[0] else best
    return best[1]


def _newton_step(
    own: Factors,
    other: Factors,
    slopes: sparse.csr_array,
    curvatures: sparse.csr_array,
    pull: Float[np.ndarray, " bias_and_rank"],
) -> Factors:
    """Returns `own` after a Newton step of each id's logistic regression. The matrices are own by other ids."""
    inputs = np.c_[np.ones(len(other)), other[:, 1:]]
    gradient = slopes @ inputs + pull[None] * own
    squares = (inputs[:, :, None] * inputs[:, None]).reshape(len(other), -1)
    hessian = (curvatures @ squares).reshape(len(own), len(pull), len(pull)) + np.diag(pull)[None]
    return own - np.linalg.solve(hessian, gradient[..., None])[..., 0]
