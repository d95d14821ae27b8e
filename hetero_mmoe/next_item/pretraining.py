"""The next-item model that a ranker trains first, and whose scores it reads: whether there is one, and its config.

It learns only from events before a time, the cut, and only rows from then on get its scores. So the ranker never learns
from a score on an event that the vectors were fitted to, which it would trust too much.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config, as_dict, fill_defaults, flatten, resolve, resolve_plain_keys
from hetero_mmoe.data.fitted import NEXT_ITEM_SCORES, Fitted
from hetero_mmoe.data.heavy_users import cap_events
from hetero_mmoe.data.item_counts.settings import read_settings
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.target_events import is_predictable
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.catalogue import find_training_events
from hetero_mmoe.next_item.event_store import as_next_item
from hetero_mmoe.next_item.fitting import fit_recommender
from hetero_mmoe.next_item.settings import choose_next_item_settings
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir
from hetero_mmoe.tasks import ANY_EVENT, NextItemTask

_FEWEST_EVENTS = 100_000  # for a next-item model that nobody asked for
_KNOTS = np.array([-7, -4, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 7])  # in nats, around what chance would give


class Pretraining(NamedTuple):
    until: int  # the cut
    config: Config
    fitted: Fitted


def read_pretraining(ranker: Fitted) -> Pretraining | None:
    saved = ranker.pretraining
    if not saved:
        return None
    return Pretraining(saved["until"], resolve_plain_keys(flatten(saved["config"])), Fitted.from_json(saved["fitted"]))


def open_next_item_workdir(workdir: Workdir) -> Workdir:
    """Returns the run of the next-item model: the workdir itself, or the one that its ranker trained first."""
    pretraining = read_pretraining(workdir.fitted)
    if not pretraining:
        return workdir
    store = as_next_item(workdir.store, pretraining.until)
    return Workdir(workdir.path / NEXT_ITEM, pretraining.config, pretraining.fitted, store)


def add_pretraining(ranker: Fitted, store: Store, config: Config, steps: int) -> Fitted:
    """Returns what is fitted for a ranker of so many `steps`, with the next-item model and its scores if it has one."""
    until = find_cut(store, config)
    if until is None:
        return ranker
    events = as_next_item(store, until)
    if not events.rows("train").stop:
        raise InputError("A next-item model needs events to predict that are earlier than the validation rows.")
    is_a_task = store.description.next_item_beside is not None
    item_counts = read_settings(ranker) if is_a_task else None  # a ranker that only reads the scores has its own
    if config.model.next_item_score is None and not is_a_task:
        from hetero_mmoe.next_item.probe import could_pay  # which imports Flax, and an export does without that

        if not could_pay(store, events, ranker, config):
            return dataclasses.replace(ranker, next_item_would_not_pay=True)
    next_item_config = _configure(events, config, config.train.steps if is_a_task else steps, item_counts is not None)
    next_item_fitted = fit_recommender(events, next_item_config, item_counts)
    saved = {"until": until, "config": as_dict(next_item_config), "fitted": next_item_fitted.to_json()}
    ranker = dataclasses.replace(
        ranker, pretraining=saved, item_counts=next_item_fitted.item_counts or ranker.item_counts
    )
    if config.model.next_item_score is False:
        return ranker

    log_probability, log_lift = NEXT_ITEM_SCORES
    log_chance = -math.log(len(events.training_items))
    return dataclasses.replace(
        ranker,
        fields=(*ranker.fields, Field(log_probability, "number"), Field(log_lift, "number")),
        knots=ranker.knots | {log_probability: (log_chance + _KNOTS).tolist(), log_lift: _KNOTS.tolist()},
    )


def _configure(events: Store, ranker: Config, steps: int, has_item_counts: bool) -> Config:
    """Returns the next-item model's config: its own defaults, and the few keys that it takes from the ranker's."""
    useful = _find_filled_fields(events) - set(ranker.data.exclude)
    settings = {
        "seed": ranker.seed,
        "data.exclude": [name for name in events.description.kinds if name not in useful],
        "data.max_ids": ranker.data.max_ids,
        "model.item_counts": has_item_counts,
        "train.parallel": ranker.train.parallel,
        "train.steps": steps,
        "train.eval_every": 2**31,  # the last model is kept, so that nothing later than the cut chooses it
    }
    config = resolve(settings)
    return fill_defaults(config, choose_next_item_settings(events, config))


def _find_filled_fields(events: Store) -> set[str]:
    """Returns the fields that some training event has. The values of any other would only be noise later."""
    rows = find_training_events(events)
    filled = set()
    for name in events.description.kinds:
        column = events.events.get(events.description.slot(name))
        if column is not None and np.nan_to_num(column[rows]).any():
            filled.add(name)
    return filled


def find_cut(store: Store, config: Config) -> int | None:
    """Returns the time before which the next-item model learns, or None if there is to be no such model."""
    description = store.description
    if description.next_item:
        return None
    item = store.manifest["item"]
    has_items = description.history and item in description.history.features and item not in config.data.exclude
    wants_scores = config.model.next_item_score
    if wants_scores or description.next_item_beside:
        if not has_items:
            raise InputError("A next-item model needs an `item` that is in `history.features`, and not excluded.")
        return _find_requested_cut(store, ranker_reads_scores=wants_scores is not False)
    if wants_scores is None and has_items and config.model.encoder != "none":
        return _find_automatic_cut(store)
    return None


def _find_automatic_cut(store: Store) -> int | None:
    """Returns the time of the first impression, if enough events are earlier. Every row then gets scores."""
    first_impression = int(store.impressions["time"].min())
    is_enough = len(_list_target_times(store, ANY_EVENT, before=first_impression)) >= _FEWEST_EVENTS
    return first_impression if is_enough else None


def _find_requested_cut(store: Store, ranker_reads_scores: bool) -> int:
    """Returns the time of the first impression, or a later one, so that the model gets half of the training events.

    If the ranker reads no scores, the model gets all events before validation.
    """
    times = store.impressions["time"]
    end_of_training = int(times[store.rows("valid").start :].min())
    target_times = _list_target_times(store, store.description.next_item_beside or ANY_EVENT, before=end_of_training)
    if not (ranker_reads_scores and len(target_times)):
        return end_of_training
    median = int(np.quantile(target_times, 0.5, method="lower"))
    return max(int(times.min()), median + 1)


def _list_target_times(store: Store, task: NextItemTask, before: int) -> Int64[np.ndarray, " events"]:
    """Returns the times of the events that the task could learn from, with heavy users capped."""
    events = store.events
    items = events[store.description.slot(store.manifest["item"])]
    is_wanted = is_predictable(task, events["engagement"], items) & (events["time"] < before)
    return events["time"][cap_events(store, np.flatnonzero(is_wanted))]
