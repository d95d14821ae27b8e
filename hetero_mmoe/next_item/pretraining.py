"""The next-item model that a ranker trains first, and whose scores it reads: whether there is one, and its events.

It learns only from events before a time, and only rows from that time on get its scores. So the ranker never learns
from a score on an event that the vectors were fitted to, which it would trust too much.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config, as_dict, built_in_part, filled, flatten, resolve
from hetero_mmoe.data import ids
from hetero_mmoe.data.event_copies import find_event_copies
from hetero_mmoe.data.fitted import NEXT_ITEM_SCORES, Fitted, fit
from hetero_mmoe.data.heavy_users import cap_events
from hetero_mmoe.data.history import visible_range
from hetero_mmoe.data.prepare.summary import split_summary
from hetero_mmoe.data.prepare.targets import all_items
from hetero_mmoe.data.store import SPLITS, Store
from hetero_mmoe.data.target_events import is_target
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.catalogue import find_training_events
from hetero_mmoe.next_item.settings import choose_next_item_settings
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir
from hetero_mmoe.tasks import ANY_EVENT, NextItemTask

_FEWEST_EVENTS, _MOST_EVENTS = 100_000, 2**22
_KNOTS = np.array([-7, -4, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 7])  # in nats, around what chance would give


class Pretraining(NamedTuple):
    until: int
    config: Config
    fitted: Fitted


def pretraining_of(ranker: Fitted) -> Pretraining | None:
    if not (saved := ranker.pretraining):
        return None
    return Pretraining(saved["until"], built_in_part(flatten(saved["config"])), Fitted.from_json(saved["fitted"]))


def open_next_item_run(workdir: Workdir) -> Workdir:
    """Returns the run of the next-item model: the workdir itself, or the one that its ranker trained first."""
    pretraining = pretraining_of(workdir.fitted)
    if not pretraining:
        return workdir
    store = as_next_item(workdir.store, pretraining.until)
    return Workdir(workdir.path / NEXT_ITEM, pretraining.config, pretraining.fitted, store)


def with_pretraining(ranker: Fitted, store: Store, config: Config, steps: int) -> Fitted:
    """Returns what is fitted for a ranker of so many `steps`, with the next-item model and its scores if it has one."""
    if (until := find_cut(store, config)) is None:
        return ranker
    events, is_task = as_next_item(store, until), store.description.next_item_beside is not None
    if not events.rows("train").stop:
        raise InputError("A next-item model needs events to predict that are earlier than the validation rows.")
    useful = _filled_fields(events) - {*config.data.exclude}
    settings = {
        "seed": config.seed,
        "data.exclude": [name for name in events.description.kinds if name not in useful],
        "data.max_ids": config.data.max_ids,
        "train.parallel": config.train.parallel,
        "train.steps": config.train.steps if is_task else steps,
        "train.eval_every": 2**31,  # the last model is kept, so that nothing later than `until` chooses it
    }
    own = filled(resolve(settings), choose_next_item_settings(events, resolve(settings)))
    saved = {"until": until, "config": as_dict(own), "fitted": fit(events, own).to_json()}
    if config.model.next_item_score is False:
        return dataclasses.replace(ranker, pretraining=saved)
    knots = (_KNOTS - math.log(len(events.training_items))).tolist(), _KNOTS.tolist()
    return dataclasses.replace(
        ranker,
        fields=(*ranker.fields, *(Field(name, "number") for name in NEXT_ITEM_SCORES)),
        knots=ranker.knots | dict(zip(NEXT_ITEM_SCORES, knots, strict=True)),
        pretraining=saved,
    )


def _filled_fields(events: Store) -> set[str]:
    """Returns the fields that some training event has. The values of any other would only be noise later."""
    description, rows = events.description, find_training_events(events)
    columns = {name: events.events.get(description.slot(name)) for name in description.kinds}
    return {name for name, column in columns.items() if column is not None and np.nan_to_num(column[rows]).any()}


def find_cut(store: Store, config: Config) -> int | None:
    """Returns the time before which the next-item model learns, or None if there is to be no such model.

    That is the first impression's. Where it was asked for, it is later if need be, to leave it half of the events.
    """
    description, item, wanted = store.description, store.manifest["item"], config.model.next_item_score
    is_asked_for = wanted or description.next_item_beside
    if description.next_item or not (is_asked_for or (wanted is None and config.model.encoder != "none")):
        return None
    if not (description.history and item in description.history.features and item not in config.data.exclude):
        if is_asked_for:
            raise InputError("A next-item model needs an `item` that is in `history.features`, and not excluded.")
        return None
    times, time = store.events["time"], store.impressions["time"]
    has_item = store.events[description.slot(item)] != ids.MISSING
    first, judged_from = int(time.min()), int(time[store.rows("valid").start :].min())
    if not is_asked_for:
        return first if len(cap_events(store, np.flatnonzero(has_item & (times < first)))) >= _FEWEST_EVENTS else None
    is_wanted = is_target(description.next_item_beside or ANY_EVENT, store.events["engagement"])
    earlier = times[cap_events(store, np.flatnonzero(has_item & is_wanted & (times < judged_from)))]
    if wanted is False or not len(earlier):
        return judged_from
    return max(first, int(np.quantile(earlier, 0.5, method="lower")) + 1)


def as_next_item(store: Store, until: int) -> Store:
    """Returns a ranker's store as that of a `next_item` task, whose training rows are the events before `until`.

    If the description has such a task, the events of the validation and test periods are the other rows.
    """
    ranker, events, item = store.description, store.events, store.manifest["item"]
    assert ranker.history is not None
    task = ranker.next_item_beside or ANY_EVENT
    description = dataclasses.replace(
        ranker, tasks=(task,), next_item_beside=None, item=item, request=None, training_only={}
    )
    parts = _rows(store, task, until)
    rows, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts]).tolist()
    columns = {name: events[name][rows] for name in ("user", "time", *map(ranker.slot, ranker.history.features))}
    # An outcome that is known late must not be predicted from the very impression that it belongs to.
    late = max(ranker.history.outcome_wait, *(label.window for label in ranker.labels))
    lag = ranker.history.delay + late * bool(ranker.history.from_impressions and ranker.next_item_beside)
    columns |= visible_range(events, columns["user"], columns["time"] - lag)
    columns |= dict.fromkeys(("labels", "final"), np.ones((len(rows), 1), bool))
    view = dataclasses.replace(
        store,
        description=description,
        impressions=columns | {"event": rows, "weight": np.ones(len(rows), np.float32)},
        training_items=np.unique(events[ranker.slot(item)][parts[0]]),
        catalogue=all_items(description, events, store.sides),
        counts={},
    )
    splits = {name: [end - len(part), end] for name, part, end in zip(SPLITS, parts, ends, strict=True)}
    summary = {"splits": {"train": split_summary(view, slice(ends[0]))} if ends[0] else {}}
    return dataclasses.replace(view, manifest=store.manifest | {"splits": splits, "summary": summary})


def _rows(store: Store, task: NextItemTask, until: int) -> list[Int64[np.ndarray, " rows"]]:
    """Returns the events to predict in each split."""
    events, items = store.events, store.events[store.description.slot(store.manifest["item"])]
    is_wanted = is_target(task, events["engagement"]) & (items != ids.MISSING)
    if store.description.next_item_beside:
        if store.manifest["summary"].get("copied_events"):  # runs of earlier releases go on predicting those
            is_wanted[1:] &= ~find_event_copies(task, events, items, range(1, len(items)))
        rows = np.flatnonzero(is_wanted)
        if not task.repeats:
            rows = rows[np.sort(np.unique(ids.scramble(events["user"][rows]) ^ items[rows], return_index=True)[1])]
        time, starts = events["time"][rows], [store.impressions["time"][store.rows(x)].min() for x in store.judged]
        valid = max(starts[0], until)  # other data than the model's own may be judged from an earlier time
        test = max(starts[-1], until)
        is_test = time >= test
        if len(starts) > 1 and valid == test:  # as on a day with dates only, whose users are dealt to the splits
            is_test &= np.isin(events["user"][rows], store.impressions["user"][store.rows("test")])
        parts = [rows[time < until], rows[(time >= valid) & ~is_test], rows[is_test]]
        if empty := [name for name, part in zip(SPLITS, parts, strict=True) if name in store.judged and not len(part)]:
            raise InputError(
                f"The task {task.name!r} has no event to predict in the {empty[0]} period. Change `split`."
            )
        return parts
    rows = cap_events(store, np.flatnonzero(is_wanted & (events["time"] < until)))
    if len(rows) > _MOST_EVENTS:  # then a random share of the users will do
        lots = ids.scramble(events["user"][rows])
        rows = rows[lots <= np.partition(lots, _MOST_EVENTS)[_MOST_EVENTS]]
    return [rows, rows[:0], rows[:0]]
