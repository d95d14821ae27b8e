"""mRMR, and three classifiers on its first K picks, as in the mRMR paper. A variant's options are `select`'s.

The first task is the target. A seed draws four fifths of the training rows, in whole clusters, and seeds the forests.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool

from hetero_mmoe import metrics
from hetero_mmoe.batch import Field
from hetero_mmoe.campaign import resampling
from hetero_mmoe.campaign.features import ColumnValues, Examples, Feature, design, fitted_feature
from hetero_mmoe.campaign.fitting import fit_model
from hetero_mmoe.data.fitting import choose_fields
from hetero_mmoe.data.store import SPLITS, Store
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.scoring.task_metrics import find_counted_rows
from hetero_mmoe.selection.mrmr import choose
from hetero_mmoe.selection.ranker_fields import SELECTABLE, field_values, loaded_fields
from hetero_mmoe.selection.settings import MODELS, SelectionSettings
from hetero_mmoe.studies.experiment import Variant
from hetero_mmoe.studies.learners import Learned, Named
from hetero_mmoe.studies.resampling import cluster_keys
from hetero_mmoe.studies.runs import Run
from hetero_mmoe.tabular.estimators import fit_forest

CLASSIFIERS = {kind.replace("_", " ").replace("bayes", "Bayes"): kind for kind in MODELS[:3]}
OPTIONS = ("k", "method", "relevance", "redundancy", "combine", "bins", "floor", "max_rows")
_SIZES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 200)
_SHARE = 0.8


def tasks(variant: Variant, store: Store) -> list[str]:
    SelectionSettings(
        **{check_choice("An option of `selection`", key, OPTIONS): value for key, value in variant.options.items()}
    )
    if not store.description.tasks[0].is_binary:
        raise InputError("A selection is for the first task, which must be binary.")
    if not _fields(variant, store):
        raise InputError("A selection needs features that are ids or numbers.")
    return list(CLASSIFIERS)


def learn(run: Run, store: Store) -> Learned:
    settings, fields = SelectionSettings(**run.variant.options, seed=run.seed), _fields(run.variant, store)
    counted, labels = find_counted_rows(store, slice(None))[:, 0], store.impressions["labels"][:, 0]
    training = counted[store.rows("train")]
    _, first_rows, cluster = np.unique(cluster_keys(store, store.rows("train")), return_index=True, return_inverse=True)
    training = training & (np.random.default_rng(run.seed).random(len(training))[first_rows[cluster]] < _SHARE)
    loaded, started = loaded_fields(store, fields, 0, training, run.config.data.max_ids), time.perf_counter()
    selection = choose(loaded, settings)
    seconds = time.perf_counter() - started

    if not (picks := [fields[loaded.names.index(name)] for name in selection.features]):
        raise InputError(f"No feature is usable. {next(iter(selection.skipped.values()))}")
    values = np.stack([field_values(store, field, slice(None), run.config.data.max_ids) for field in picks])
    fitting = values[:, store.rows("train")][:, training], labels[store.rows("train")][training]
    features = [
        fitted_feature(field.name, "numbers" if field.kind == "number" else "categories", own)
        for field, own in zip(picks, fitting[0], strict=True)
    ]
    sizes = [*(k for k in _SIZES if k < len(picks)), len(picks)]
    scores = {split: Named() for split in SPLITS[1:]}
    curves: dict[str, Any] = {split: {name: {"auc": [], "f1": []} for name in CLASSIFIERS} for split in scores}
    for name, kind in CLASSIFIERS.items():
        for k in sizes:
            probabilities = _classifier(kind, features[:k], *fitting, run.seed)
            for split, named in scores.items():  # validation first, which sets the threshold
                named[name] = 0, probabilities(values[:, (rows := store.rows(split))])
                truth, own = labels[rows][counted[rows]], named[name][1][counted[rows]]
                if split == "valid":
                    threshold = best_threshold(truth, own)
                curves[split][name]["auc"].append(metrics.auc(truth, own, np.ones(len(own))))
                curves[split][name]["f1"].append(f1(truth, own >= threshold))
    among = resampling.correlations(
        resampling.pool(loaded, selection.features, settings), {"picks": selection.features}
    )
    facts = {"picks": selection.features, "selection_seconds": seconds, "redundancy": among["picks"]["mean"]}
    return Learned(scores, facts | {"sizes": sizes, "curves": curves})


def _classifier(
    kind: str, features: list[Feature], values: ColumnValues, labels: np.ndarray, seed: int
) -> Callable[[ColumnValues], metrics.Values]:
    """The forest is scikit-learn's, as in the paper. The other two are a campaign's, which need no validation rows."""
    if kind != "random_forest":
        rows = np.arange(len(labels))
        ones = np.ones(len(labels))
        examples = Examples(features, values, 1.0 * labels, {}, values[:, :0], ones[:0], rows, rows[:0], ones, ones[:0])
        return fit_model(kind, examples).probabilities
    forest = fit_forest(design(features, values, False).inputs, labels, has_classes=True, seed=seed)
    return lambda cells: forest.predict_proba(design(features, cells, False).inputs)[:, 1]


def _fields(variant: Variant, store: Store) -> list[Field]:
    return [f for f in choose_fields(store, variant.config.data.exclude) if f.on_candidate and f.kind in SELECTABLE]


def best_threshold(labels: Bool[np.ndarray, " rows"], scores: metrics.Values) -> float:
    """The one with the highest F1."""
    order = np.argsort(-scores, kind="stable")
    last_of_tie = np.diff(scores[order], append=-np.inf) != 0
    each = np.cumsum(labels[order]) / (np.arange(1, len(order) + 1) + labels.sum())
    return float(scores[order][np.argmax(each * last_of_tie)])


def f1(labels: Bool[np.ndarray, " rows"], chosen: Bool[np.ndarray, " rows"]) -> float:
    return float(2 * (labels & chosen).sum() / max(labels.sum() + chosen.sum(), 1))
