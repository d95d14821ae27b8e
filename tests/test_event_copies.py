"""Which events a recommender is judged on."""

import numpy as np
import pytest

from hetero_mmoe.cli import display
from hetero_mmoe.config import Config
from hetero_mmoe.data import event_copies
from hetero_mmoe.next_item.event_store import as_next_item
from hetero_mmoe.next_item.results import _warn_of_repeats
from tests.logs import START, prepared, shown
from tests.next_item.test_next_item import NEXT


def logged_twice(later, start=START * 1000):
    """Each of 20 users has a basket of two new items every minute. Times are in milliseconds."""
    rows = np.arange(400)
    times = start + 60_007 * (rows // 40) + rows % 20
    return {"user": np.r_[rows, rows] % 20, "item": np.r_[rows, rows], "time": np.r_[times, times + later]}


@pytest.mark.parametrize(("later", "targets"), [(0, 800), (7, 400), (1000, 400), (1001, 800)])
def test_a_repeat_within_a_second_is_history_and_no_target(tmp_path, monkeypatch, capsys, later, targets):
    monkeypatch.setattr(event_copies, "_EVENTS_AT_A_TIME", 7)
    store = prepared(tmp_path, {"events": logged_twice(later)}, **NEXT)
    assert len(store) == targets and len(store.events["user"]) == 801
    display.print_summary(store, Config())
    assert ("400 events repeat their user's item" in capsys.readouterr().out) == (targets == 400)


def test_times_that_only_give_an_order_have_no_copies(tmp_path):
    assert len(prepared(tmp_path, {"events": logged_twice(1, start=1)}, **NEXT)) == 800


def test_nor_has_an_order_that_is_written_as_seconds(tmp_path):
    events = {"user": np.arange(80) % 20, "item": ["a"] * 80, "time": START + 1 + np.arange(80) // 20}
    assert len(prepared(tmp_path, {"events": events}, **NEXT)) == 80


def test_an_order_just_after_a_view_is_still_predicted(tmp_path):
    events = logged_twice(7) | {"action": ["view"] * 400 + ["order"] * 400}
    keys = {"history": {"events": "events.csv", "engagement": "action"}}
    keys["tasks"] = {"next": {"kind": "next_item", "engagement": ["order"]}}
    assert len(prepared(tmp_path, {"events": events}, **NEXT | keys)) == 400


def test_a_task_beside_impressions_leaves_them_out_too(tmp_path):
    files = {"shown": shown(10), "events": logged_twice(7)}
    tasks = {"click": {"label": "click"}, "next": {"kind": "next_item"}}
    store = prepared(tmp_path, files, item="item", history={"events": "events.csv"}, tasks=tasks)
    assert len(as_next_item(store, int(store.impressions["time"][store.rows("valid")].min()))) == 400


@pytest.mark.parametrize(("later", "warns"), [(7, False), (5000, True)])
def test_later_copies_are_named_as_the_cause(tmp_path, later, warns):
    store = prepared(tmp_path, {"events": logged_twice(later)}, **NEXT)
    warnings = list(_warn_of_repeats(store, np.arange(len(store))[store.rows("test")]))
    assert ["logged more than once" in warning for warning in warnings] == [True] * warns


@pytest.mark.parametrize("split", ["leave_one_out", None])
def test_the_events_of_a_last_day_with_dates_only_count(tmp_path, split):
    times = (np.datetime64("2024-03-01T00:00:01") + 977 * np.arange(400)).astype(str)
    times[-60:] = "2024-03-06"
    events = {"user": np.arange(400) % 20, "item": np.arange(400), "time": times}
    store = prepared(tmp_path, {"events": events}, **NEXT | {"split": split or {"valid": 0.2, "test": 0.1}})
    assert store.impressions["final"].all()
