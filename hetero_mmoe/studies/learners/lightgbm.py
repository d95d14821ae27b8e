"""LightGBM, a model for each task, on the ranker's rows and counts. A variant's options are its parameters."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Float32, Shaped, UInt64

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.cells import to_device_cells
from hetero_mmoe.data.batching.log_counts import LogCounts
from hetero_mmoe.data.fitted import Fitted, find_column
from hetero_mmoe.data.fitting import choose_fields, fit
from hetero_mmoe.data.history import find_visible_range
from hetero_mmoe.data.item_counts.column import add_item_count_field, add_item_counts
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.tally import count_ids
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.model.counts import count_features
from hetero_mmoe.scoring.task_metrics import find_counted_rows
from hetero_mmoe.studies.experiment import Variant
from hetero_mmoe.studies.learners import Learned, Named, trained_tasks
from hetero_mmoe.studies.runs import Run
from hetero_mmoe.tables.times import DAY
from hetero_mmoe.tabular.trees import LabelledRows, TreeFitter, list_parameters

DEFAULTS = {
    "learning_rate": 0.03,
    "num_leaves": 31,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.3,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 10,
    "max_bin": 63,
    "num_iterations": 3000,
    "early_stopping_round": 100,
}
_FLAGGED_IDS, _PRIOR_ROWS, _ROWS_AT_A_TIME = 64, 10, 2**15


def tasks(variant: Variant, store: Store) -> list[str]:
    choose_fields(store, variant.config.data.exclude)
    _check_options(variant)
    return list(trained_tasks(variant.config, store))


def _check_options(variant: Variant) -> None:
    """LightGBM would ignore a misspelled parameter, and an alias of one that has a default here."""
    aliases = list_parameters()
    for key in variant.options:
        if key not in aliases:
            main_names = [name for name, others in aliases.items() if key in others]
            hint = f"Its main name is {main_names[0]!r}." if main_names else suggest(key, aliases)
            raise InputError(f"Variant {variant.name!r}: LightGBM takes no {key!r} here. {hint}")


def learn(run: Run, store: Store) -> Learned:
    inputs, categories = design(store, run.config)
    is_counted = find_counted_rows(store, slice(None))
    outcomes = store.outcomes(slice(None))

    def select_rows(split: str, task: int) -> LabelledRows:
        rows = store.rows(split).start + np.flatnonzero(is_counted[store.rows(split), task])
        return LabelledRows(inputs[rows], outcomes[rows, task], store.impressions["weight"][rows])

    scores = {split: Named() for split in store.evaluated_splits}
    rounds = {}
    for name, task in trained_tasks(run.config, store).items():
        objective = "binary" if store.description.tasks[task].is_binary else "tweedie"
        parameters = DEFAULTS | {"objective": objective} | run.variant.options
        trees = TreeFitter(
            select_rows("train", task), select_rows("valid", task), categories, run.seed, parameters
        ).fit()
        rounds[name] = trees.best_round
        for split, named in scores.items():
            named[name] = task, trees.predict(inputs[store.rows(split)])
    return Learned(scores, {"trees": rounds})


def design(store: Store, config: Config) -> tuple[Float32[np.ndarray, "rows inputs"], list[int]]:
    """Returns LightGBM's matrix of inputs, and the positions of those that are categories."""
    fitted = dataclasses.replace(fit(store, config), capacities={})  # trees keep no state, so their counts are exact
    fitted = add_item_count_field(fitted, store, config)
    store = add_item_counts(fitted, store, store)
    parts = list[np.ndarray]()
    categories = []
    for field in (field for field in fitted.fields if field.on_candidate):
        if field.kind == "id" and not field.is_large:
            categories.append(sum(part.shape[1] for part in parts))
        parts.append(_columns(store, fitted, field, config))
    return np.concatenate([*parts, *_counts(store, fitted, config)], axis=1, dtype=np.float32), categories


def _columns(store: Store, fitted: Fitted, field: Field, config: Config) -> Shaped[np.ndarray, "rows C"]:
    """Returns a field's inputs. `ids` become a flag for each of the most common."""
    stored, training = store.impressions[find_column(store, field)], store.rows("train")
    if field.kind == "id" and field.is_large:
        return np.stack(list(earlier_rates(store, stored)), axis=1)
    if field.kind == "id":
        known = np.unique(stored[training])
        at = np.searchsorted(known, stored).clip(max=len(known) - 1)
        return np.where(known[at] == stored, at, np.nan)[:, None]
    if field.kind == "ids":
        cells = store.pools[find_column(store, field)].take(stored, min(fitted.widths[field.name], config.data.max_ids))
        common = np.array(count_ids([cells[training]]).most_common(_FLAGGED_IDS), np.uint64)
        return (cells[:, :, None] == common[None, None]).any(axis=1)
    return to_device_cells(store, fitted, field, stored, 0).reshape(len(stored), -1)


def earlier_rates(store: Store, items: UInt64[np.ndarray, " rows"]) -> Iterator[Float[np.ndarray, " rows"]]:
    """Yields what trees get in place of an embedding: an id's earlier training rows, and each task's rate."""
    times, description = store.impressions["time"], store.description
    if description.time is None:  # the training rows come first, in a random order
        count = store.rows("train").stop
        times = np.r_[np.random.default_rng(0).permutation(count), np.full(len(times) - count, count)]
    for task, label in enumerate(description.labels):
        at = np.flatnonzero(find_counted_rows(store, store.rows("train"))[:, task])
        at = at[np.lexsort((times[at], items[at]))]
        history = description.history
        wait = max(label.window or (DAY if label.time else 0), history.delay + history.outcome_wait if history else 0)
        start, end = find_visible_range({"user": items[at], "time": times[at]}, items, times - wait).values()
        positives = np.r_[0, np.cumsum(store.outcomes(at)[:, task])]
        prior = _PRIOR_ROWS * positives[-1] / max(len(at), 1)
        yield from (end - start, (positives[end] - positives[start] + prior) / (end - start + _PRIOR_ROWS))


def _counts(store: Store, fitted: Fitted, config: Config) -> list[Float32[np.ndarray, "rows features"]]:
    if not fitted.has_counts:
        return []
    counts = LogCounts(store, fitted, config.data.max_ids)
    parts = np.split(np.arange(len(store)), range(_ROWS_AT_A_TIME, len(store), _ROWS_AT_A_TIME))
    return [np.concatenate([np.reshape(count_features(counts[rows]), (len(rows), -1)) for rows in parts])]
