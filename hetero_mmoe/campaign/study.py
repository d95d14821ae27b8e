"""One target: select on training rows, choose the model and K on validation rows, and judge on test rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hetero_mmoe.campaign import insights, resampling
from hetero_mmoe.campaign.features import Feature, fitted_feature
from hetero_mmoe.campaign.models import Model, fit_arrays
from hetero_mmoe.campaign.pipeline import Campaign
from hetero_mmoe.campaign.rows import PARTS, Rows, read_rows
from hetero_mmoe.errors import InputError
from hetero_mmoe.metrics import auc, task_metrics
from hetero_mmoe.selection.cells import as_category, as_floats
from hetero_mmoe.selection.inputs import open_files, positions
from hetero_mmoe.selection.mrmr import Selection, choose, load
from hetero_mmoe.tables.reader import Reader

_SIZES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100, 150, 200, 300, 500)
_TOO_GOOD = 0.98


class Study(NamedTuple):
    selection: Selection  # cut to the chosen K
    model: Model
    results: dict[str, Any]


def study(campaign: Campaign, spark: Any, say: Callable[[str], object]) -> Study:
    rows, settings = read_rows(campaign), campaign.selection
    table = open_files(campaign.source, rows.training_labels(), spark)
    keys = {campaign.id, campaign.split.time, campaign.split.group, *campaign.other_labels} - {None}
    present = Reader(campaign.source).present(sorted(map(str, keys)))
    left_out = [*settings.exclude, *(table.names[at] for at in positions(table.names, present, "A target"))]
    say(f"{campaign.name}: selecting from {len(table.names):,} columns on {rows.fitted.sum():,} training rows")
    loaded = load(table, dataclasses.replace(settings, exclude=left_out))
    if not (selection := choose(loaded, settings)).selected:
        raise InputError(f"{campaign.name}: no column of {campaign.table} is usable. `select` says why.")

    categorical = {loaded.names[i] for i in loaded.extent.reading.categories}
    values, kinds, texts, decimal_commas = _read(campaign, selection.features, categorical)
    features = [
        fitted_feature(name, kinds[name], own[rows.fitted])
        for name, own in zip(selection.features, values, strict=True)
    ]
    sizes = [
        k for k in sorted({*_SIZES, len(loaded.kept), len(features)}) if max(len(loaded.kept), 1) <= k <= len(features)
    ]
    say(f"{campaign.name}: fitting each model at {len(sizes)} values of K")
    model, curves = _best_model(campaign, rows, features, values, sizes)
    count, test, held_out = len(model.features), rows.part == 2, rows.part > 0
    scores, labels = model.probabilities(values[:, test]), rows.labels[test]
    judged = task_metrics(labels, scores, np.ones(len(labels)), np.zeros(len(labels)))

    say(f"{campaign.name}: checking the {count} picks")
    pool, picks = resampling.pool(loaded, selection, settings), selection.features[:count]
    stability = resampling.stability(pool, dataclasses.replace(settings, k=count), campaign.resamples)
    results = {
        "label": campaign.label,
        "decimal_commas": decimal_commas,
        "parts": {name: _size(rows.labels[rows.part == i]) for i, name in enumerate(PARTS)},
        "fitted": _size(rows.labels[rows.fitted]),
        "model": model.kind,
        "k": count,
        "validation_auc": {"k": sizes, "models": curves},
        "test": {name: judged[name] for name in ("rows", "auc", "logloss", "calibration", "ece")},
        "auc_interval": insights.auc_interval(labels, scores),
        "lift": insights.lift(labels, scores),
        "relevance": list(selection.relevance.items()),
        "picks": [
            {"feature": feature.name, "stability": stability.get(feature.name)}
            | insights.difference(feature, own[held_out], rows.labels[held_out], texts.get(feature.name, {}))
            for feature, own in zip(model.features, values, strict=False)
        ],
        "correlation": resampling.correlations(pool, {"picks": picks, "top": list(selection.relevance)[:count]}),
        "skipped": selection.skipped,
        "notices": [*rows.notices, *selection.notices, *_doubts(judged)],
    }
    return Study(dataclasses.replace(selection, selected=selection.selected[:count]), model, results)


def _read(
    campaign: Campaign, names: Sequence[str], categorical: set[str]
) -> tuple[Float[np.ndarray, "columns rows"], dict[str, str], dict[str, dict[float, str]], bool]:
    """Returns the columns, their kinds, the text of their common categories, and whether decimal commas were met."""
    parts, texts = [], {name: dict[float, str]() for name in names if name in categorical}
    kinds = dict.fromkeys(names, "numbers")
    for chunk in Reader(campaign.source).read(names, numbers=set(names) - categorical):
        columns = {name: as_floats(chunk, name, name in categorical) for name in names}
        parts.append(np.stack([column.values for column in columns.values()], dtype=float))
        kinds |= {name: column.kind for name, column in columns.items() if column.kind in ("categories", "times")}
        for name, known in texts.items():
            tally = chunk.ids(name).drop_null().value_counts()
            common = tally.field("values").take(np.argsort(-tally.field("counts").to_numpy())[:1000])
            known.update(zip(as_category(common).tolist(), common.to_pylist(), strict=True))
    return np.concatenate(parts, axis=1), kinds, texts, chunk.survey.met_decimal_commas


def _best_model(
    campaign: Campaign, rows: Rows, features: list[Feature], values: np.ndarray, sizes: list[int]
) -> tuple[Model, dict[str, list[float]]]:
    """The fewest columns with which some model is within `tolerance` of the best of all, and the best model there."""
    training, validation = ((values[:, chosen], rows.labels[chosen]) for chosen in (rows.fitted, rows.part == 1))
    leaders, curves = [], {kind: list[float]() for kind in campaign.models}
    for k in sizes:
        models = []
        for kind, curve in curves.items():
            arrays = fit_arrays(kind, features[:k], *training, campaign.selection.seed)
            models.append(model := Model(kind, features[:k], arrays, rows.kept_share, campaign.id))
            curve.append(auc(validation[1], model.probabilities(validation[0]), np.ones(len(validation[1]))) or 0)
        leaders.append(models[int(np.argmax([curve[-1] for curve in curves.values()]))])
    best = np.max(list(curves.values()), axis=0)
    return leaders[int(np.argmax(best >= best.max() - campaign.tolerance))], curves


def _size(labels: np.ndarray) -> dict[str, int]:
    return {"rows": len(labels), "responders": int(labels.sum())}


def _doubts(judged: dict[str, Any]) -> list[str]:
    doubts = []
    if judged["auc"] > _TOO_GOOD:
        doubts.append("Warning: the model is almost perfect. Is every pick known before the outcome?")
    if not 0.8 < judged["calibration"] < 1.25:
        doubts.append(
            f"Warning: the probabilities add up to {judged['calibration']:.2f} times the test rows' responders. "
            "Trust the order of the list more than its numbers."
        )
    return doubts
