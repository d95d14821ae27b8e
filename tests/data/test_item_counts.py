"""Item counts against a slow loop over the events, and the rules that decide whether a log has them."""

import dataclasses

import numpy as np
import pytest

from hetero_mmoe.config import resolve
from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.data.idle_keys import find_idle_keys
from hetero_mmoe.data.item_counts import periods as periods_module
from hetero_mmoe.data.item_counts.column import add_item_count_field
from hetero_mmoe.data.item_counts.counts import ITEMS, ItemCounts
from hetero_mmoe.data.item_counts.events import ItemEvents, find_previous_items, gather_ids
from hetero_mmoe.data.item_counts.features import compute_features, count_features, smooth_shares
from hetero_mmoe.data.item_counts.periods import count_as_of, count_events, count_store
from hetero_mmoe.data.item_counts.settings import HALF_LIVES, Channel, ItemCountSettings, read_settings
from hetero_mmoe.serving.count_loops import describe_rows
from hetero_mmoe.tables.times import DAY, HOUR, SECOND
from tests.logs import START, prepared

SETTINGS = ItemCountSettings(["item", "brand"], [Channel("order", [2])], [10, 80, 1000, 5000, 9000], False)
ORIGIN = START * SECOND


def random_events(count, seed=0, span=20 * DAY, tick=HOUR):
    """One item has half of the events, some have no item, and many share an instant."""
    random = np.random.default_rng(seed)
    items = np.where(random.random(count) < 0.5, 1, random.integers(12, size=count)).astype(np.uint64)
    time = ORIGIN + random.integers(span // tick, size=count) * tick
    engagement = random.integers(1, 3, count).astype(np.uint64)
    ids = np.stack([items, items % 3], axis=1)
    return ItemEvents(np.ones_like(items), time, engagement, ids, items * 0, np.full(count, None))


NO_EVENTS = random_events(0)


def slow_sums(events, field, key, before):
    sums = np.zeros((2, len(HALF_LIVES)))
    for time, engagement, ids in zip(events.time, events.engagement, events.ids, strict=True):
        if key and ids[field] == key and time < before:
            sums += np.outer([1, engagement == 2], [0.5 ** ((before - time) / SECOND / life) for life in HALF_LIVES])
    return sums


def assert_counts_equal_the_loop(counts, events, queries):
    sums = counts.sum_fields(queries.ids, queries.time)
    for row, (ids, before) in enumerate(zip(queries.ids, queries.time, strict=True)):
        for field, key in enumerate(ids):
            np.testing.assert_allclose(sums.of_fields[row, field], slow_sums(events, field, key, before), 1e-4, 1e-4)
            earlier = events.time[(events.ids[:, field] == key) & (events.time < before) & (key > 0)]
            assert sums.ages[row, field] == (before - earlier.min() if len(earlier) else -1)
        of_log = sum(slow_sums(events, 0, key, before) for key in range(12))
        np.testing.assert_allclose(sums.of_log[row], of_log, 1e-4, 1e-4)


def test_the_sums_at_any_time_are_those_of_the_strictly_earlier_events():
    events = random_events(300)
    assert_counts_equal_the_loop(count_events(SETTINGS, events), events, random_events(30, 1, 22 * DAY))


def test_a_long_log_is_counted_in_periods_and_an_export_keeps_the_last(monkeypatch, tmp_path):
    monkeypatch.setattr(periods_module, "EVENTS_IN_A_PERIOD", 40)
    events = random_events(300, tick=DAY)
    queries = random_events(40, 1, 22 * DAY, DAY // 2)
    periods = list(count_as_of(SETTINGS, events, queries.time))
    assert len(periods) > 5
    assert sorted(np.concatenate([rows for _, rows in periods])) == list(range(40))
    for counts, rows in periods:
        assert_counts_equal_the_loop(counts, events, queries.select(rows))

    count_events(SETTINGS, events).write(folder := ArrayFolder(tmp_path))
    exported = ItemCounts.read(folder, SETTINGS)
    assert 40 <= len(exported.logged.events.time) < 80
    assert_counts_equal_the_loop(exported, events, queries.select(queries.time > exported.logged.horizon))
    early = ORIGIN + 3 * DAY  # it then lacks events, and has none of the future
    sums, _ = exported.look_up(ITEMS, np.ones(1, np.uint64), np.array([early]))
    assert (sums[0] <= slow_sums(events, 0, 1, early) + 1e-4).all()


def test_events_may_be_added_in_any_order_and_removed_again():
    logged = random_events(100, 0, tick=2)
    later = random_events(200, 1, 30 * DAY, tick=2)
    later = later._replace(time=later.time + 1)  # so that none looks like a logged one
    mistaken = later.select(slice(50))._replace(engagement=np.full(50, 2, np.uint64))
    counts = count_events(SETTINGS, logged).add(mistaken)
    for rows in np.array_split(np.arange(200), 60):
        counts = counts.add(later.select(rows))
    counts = counts.replace(mistaken, NO_EVENTS)
    assert len(counts.added) <= 3
    assert_counts_equal_the_loop(counts, ItemEvents.concatenate([logged, later]), random_events(20, 2, 32 * DAY))


def test_an_event_of_the_log_counts_once_and_a_further_one_like_it_counts_too():
    logged = random_events(100, tick=DAY)
    counts = count_events(SETTINGS, logged).add(logged.select(slice(60))).add(logged.select(slice(60, None)))
    assert not counts.added
    twins = logged.select(slice(5))
    queries = random_events(20, 2, 22 * DAY)
    assert_counts_equal_the_loop(counts.add(twins), ItemEvents.concatenate([logged, twins]), queries)
    given = ItemEvents.concatenate([twins, logged])
    assert_counts_equal_the_loop(counts.add(twins).replace(given, NO_EVENTS), logged, queries)


def test_with_dates_only_another_users_like_event_is_no_repeat():
    logged = random_events(100, tick=DAY)
    others = logged._replace(user=logged.user + 1)
    counts = count_events(SETTINGS, logged).add(others)
    assert_counts_equal_the_loop(counts, ItemEvents.concatenate([logged, others]), random_events(20, 2, 22 * DAY))


def test_a_logged_impression_with_other_labels_counts_once_in_whichever_order_it_comes():
    logged = random_events(60, tick=SECOND)
    relabelled = logged._replace(engagement=3 - logged.engagement)
    counts = count_events(dataclasses.replace(SETTINGS, outcomes=[1, 2]), logged)
    assert not counts.add(relabelled).added
    queries = random_events(10, 2, 22 * DAY)
    for first, second in [(logged, relabelled), (relabelled, logged)]:
        both = counts.add(first).add(second)
        assert_counts_equal_the_loop(both, ItemEvents.concatenate([logged, relabelled]), queries)
        assert_counts_equal_the_loop(both.replace(first, NO_EVENTS), logged, queries)


def test_the_previous_item_is_of_the_users_own_earlier_instant():
    user, time, item = np.array([[1, 1, 1, 1, 2, 2], [5, 5, 6, 7, 7, 8], [30, 20, 10, 40, 50, 60]])
    previous = find_previous_items(user.astype(np.uint64), time, item.astype(np.uint64))
    assert previous.tolist() == [0, 0, 30, 10, 0, 50]


@pytest.mark.parametrize("moments", [1, 12])
def test_a_requests_compiled_loop_gives_the_features_of_numpy(moments):
    items = np.arange(1, 13, dtype=np.uint64)  # the last has no event
    before = ORIGIN + np.linspace(21 * DAY, HOUR, moments).astype(np.int64)
    sums = count_events(SETTINGS, random_events(30)).sum_fields(np.stack([items, items % 3], axis=1), before)
    expected = compute_features(SETTINGS, sums)
    np.testing.assert_allclose(compute_features(SETTINGS, sums, describe_rows), expected, atol=1e-5)


def steady_features(days, events_a_day, wait=0):
    events = random_events(days * events_a_day, span=days * DAY, tick=SECOND)
    sums = count_events(SETTINGS, events).sum_fields(np.ones((1, 2), np.uint64), np.array([ORIGIN + days * DAY + wait]))
    return compute_features(SETTINGS, sums)[0], smooth_shares(SETTINGS, sums.of_fields[0, 0, 0], sums.of_log[0, 0])


def test_the_features_drift_neither_as_the_log_grows_nor_with_its_traffic():
    usual, _ = steady_features(10, 10_000)
    assert usual.shape == (count_features(SETTINGS),)
    for days, events_a_day in [(40, 10_000), (10, 20_000)]:
        assert np.abs(steady_features(days, events_a_day)[0] - usual).max() < 0.3


def test_without_new_events_a_short_share_falls_back_on_the_longer_one():
    _, shares = steady_features(10, 100, wait=DAY)
    np.testing.assert_allclose(shares[:2], shares[2], rtol=1e-3)


def shop(rows=2400, **columns):
    item = np.arange(rows) % 600
    shown = {"user": np.arange(rows) % 7, "time": START + 60 * np.arange(rows), "item": item, "brand": item // 2}
    shown |= {"street": np.arange(rows) % 401, "click": np.arange(rows) % 7 < 4, "order": np.arange(rows) % 7 < 1}
    return {"shown": {name: np.asarray(cells).astype(int).tolist() for name, cells in (shown | columns).items()}}


KEYS = {"features": {"item": "id", "brand": "id", "street": "id"}, "item": "item", "history": {"delay": "0s"}}
KEYS |= {"tasks": {"click": {"label": "click"}, "order": {"label": "order", "given": "click", "window": "11h"}}}


def settings_of(store, **config):
    return read_settings(add_item_count_field(fit(store, resolve(config)), store, resolve(config)))


def test_a_row_counts_other_users_rows_and_their_labels_once_those_are_known(tmp_path):
    store = prepared(tmp_path, shop(), **KEYS)
    settings = settings_of(store)
    assert settings.fields == ["item", "brand"]  # a street says nothing of the item
    assert [(channel.name, channel.among) for channel in settings.channels] == [
        ("impressions", 0),
        ("click", 1),
        ("order", 2),
    ]
    rows = store.impressions
    ids = gather_ids(store.description, settings, rows)
    found = count_store(settings, store).sum_fields(ids, rows["time"]).of_fields[:, 0, 1:, -1]
    waited = np.where(ids[:, None, 0] == ids[None, :, 0], rows["time"][:, None] - rows["time"][None], 0)
    clicked, ordered = rows["labels"].T[:, None]
    expected = [waited > 0, (waited > 0) & clicked, (waited > 11 * HOUR) & ordered]
    np.testing.assert_array_equal(found, np.sum(expected, axis=2).T)
    assert ((waited > 0) & ordered).sum() > found[:, 2].sum() > 0


@pytest.mark.parametrize("history", [None, {"events": "events.csv", "engagement": "action", "delay": "0s"}])
def test_impressions_that_no_history_has_count_too_and_their_labels_wait(tmp_path, history):
    events = {"user": [1, 2], "time": [START, START], "item": [0, 0], "action": ["click", "view"]}
    events |= {"brand": [0, 0], "street": [0, 0]}
    users = np.where(np.arange(2400) % 5, np.arange(2400) % 7, None)  # one with no user counts too
    tables = {"shown": shop()["shown"] | {"user": users.tolist(), "item": (np.arange(2400) % 60).tolist()}}
    store = prepared(tmp_path, tables | {"events": events}, **KEYS | {"history": history})
    settings = settings_of(store)
    rows = store.impressions
    ids = gather_ids(store.description, settings, rows)
    found = count_store(settings, store).sum_fields(ids, rows["time"]).of_fields[:, 0, 1:4, -1]
    waited = np.where(ids[:, None, 0] == ids[None, :, 0], rows["time"][:, None] - rows["time"][None], 0)
    clicked, ordered = rows["labels"].T[:, None]
    expected = [waited > 0, (waited > DAY) & clicked, (waited > 11 * HOUR) & ordered]
    np.testing.assert_array_equal(found, np.sum(expected, axis=2).T)
    assert found.max(axis=0).min() > 0


@pytest.mark.parametrize(
    ("columns", "keys", "reason"),
    [
        ({"time": np.arange(2400)}, {"calendar": []}, "only give each user's order"),
        ({}, {"split": {"valid": 0.1, "test": 0.1, "per_user": True}}, "would leak"),
        ({}, {"history": None, "item": None}, "names no `item`"),
    ],
)
def test_some_logs_get_none_and_asking_for_them_is_refused(tmp_path, columns, keys, reason):
    store = prepared(tmp_path, shop(**columns), **KEYS | keys | {"tasks": {"click": {"label": "click"}}})
    assert settings_of(store) is None
    assert reason in find_idle_keys(resolve({}), store.description)["model.item_counts"]


@pytest.mark.parametrize(("shift", "has_counts"), [(30, False), (10**6, True)])
def test_files_as_splits_get_them_only_if_they_follow_each_other_in_time(tmp_path, shift, has_counts):
    times = START + 60 * np.arange(2400)
    files = {name: shop(time=times + i * shift)["shown"] for i, name in enumerate(["shown", "valid", "test"])}
    store = prepared(tmp_path, files, **KEYS, split={"valid": "valid.csv", "test": "test.csv"})
    assert (settings_of(store) is not None) == has_counts
    assert settings_of(store, **{"model.item_counts": False}) is None
    assert settings_of(store, **{"data.exclude": "item"}) is None
