"""The lifelong counts against a slow loop over each row's history."""

import math

import numpy as np
import pytest

from hetero_mmoe.batch import HALF_LIVES
from hetero_mmoe.config import resolve
from hetero_mmoe.data.batching import log_counts, totals
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.serving.user_counter import UserCounter
from tests.logs import START, counts_of, fingerprints, history, prepared, shown

STREAMING = {"model.encoder": "streaming"}


def random_log(folder, seed, events=300):
    random = np.random.default_rng(seed)

    def table(rows):
        return {
            "user": random.choice(["a", "b", "c", ""], rows, p=[0.6, 0.3, 0.05, 0.05]).tolist(),
            "time": (START + 1800 * random.integers(200, size=rows)).tolist(),
            "item": random.choice([*"abcdefghij", ""], rows).tolist(),
            "tags": ["|".join(random.choice([*"uvwxyz"], random.integers(3), replace=False)) for _ in range(rows)],
        }

    past = table(events) | {"action": random.choice(["view", "buy"], events).tolist()}
    files = {"shown": table(80) | {"click": [0, 1] * 40}, "events": past}
    settings = {"events": "events.csv", "engagement": "action", "delay": "1h"}
    return prepared(folder, files, features={"item": "id", "tags": "ids"}, history=settings, calendar=[])


def slow_counts(store, row, values_of, capacity):
    """One group's. `values_of` gives the values in a row of a table."""
    held, actions = {}, sorted(fingerprints("view", "buy"))
    for event in range(store.impressions["start"][row], store.impressions["end"][row]):
        for value in values_of(store.events, event):
            held[value] = [*held.pop(value, []), event]
            if len(held) > capacity:
                del held[next(iter(held))]
    asked, counts = values_of(store.impressions, row), []
    for action in (None, *actions):
        met = [e for value in asked for e in held.get(value, []) if action in (None, store.events["engagement"][e])]
        ages = [(store.impressions["time"][row] - store.events["time"][event]) / 1e6 for event in met]
        sums = [sum(0.5 ** (age / half_life) for age in ages) / max(len(asked), 1) for half_life in HALF_LIVES]
        counts.append([*sums, min(ages, default=-1)])
    return counts


@pytest.mark.parametrize(("seed", "capacity"), [(0, 0), (1, 0), (2, 1), (3, 3), (4, 5)])
def test_counts_equal_those_of_a_slow_loop(tmp_path, monkeypatch, seed, capacity):
    monkeypatch.setattr(log_counts, "_PART", 50 if seed % 2 else 10**6)
    store = random_log(tmp_path, seed)
    found = counts_of(store, STREAMING | {"model.counted_values": capacity} if capacity else {})
    groups = [
        lambda table, row: [1],
        lambda table, row: [value for value in [table["f0"][row]] if value],
        lambda table, row: [value for value in store.pools["f1"].take(table["f1"][row : row + 1], 3)[0] if value],
    ]
    expected = [[slow_counts(store, row, group, capacity or math.inf) for group in groups] for row in range(80)]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    assert found[:, 1:, :, -2].max() > 1


@pytest.mark.parametrize("capacity", [0, 1, 4])
def test_a_few_events_at_a_time_give_the_counts_of_the_whole_log(tmp_path, capacity):
    store = random_log(tmp_path, 5)
    kept = STREAMING | {"model.counted_values": capacity} if capacity else {}
    config = resolve({"data.history_length": 400} | kept)
    fitted, random = fit(store, config), np.random.default_rng(0)
    counter, (timelines, candidates) = UserCounter(fitted), Batcher(store, fitted, config).gather_batch(np.arange(80))
    for row in np.flatnonzero(store.history_lengths(slice(None)) <= timelines.time.shape[1])[::5]:
        held, start, length = counter.initial_state, store.impressions["start"][row], candidates.cutoff[row]
        cuts = np.sort(random.integers(length + 1, size=4)) if row % 2 else np.arange(length)  # or one by one
        for part in filter(len, np.split(np.arange(length), cuts)):
            events = {name: cells[row, part] for name, cells in timelines.fields.items()}
            held = counter.update(held, events, store.events["time"][start + part])
        cells = {name: cells[row : row + 1] for name, cells in candidates.fields.items()}
        found = counter.compute_counts(held, cells, store.impressions["time"][row : row + 1])
        np.testing.assert_allclose(found[0], candidates.counts[row], rtol=1e-5, atol=1e-6)
        assert not capacity or [x.shape for x in held] == [x.shape for x in counter.initial_state]


def test_the_window_does_not_limit_them(tmp_path):
    store = prepared(tmp_path, {"shown": shown(200, item=["rice"] * 200)}, history={"delay": "0s"})
    assert history(store, 199) == ["rice"] * 199
    for settings in ({"data.history_length": 0}, {"data.history_length": 4}, {"model.encoder": "none"}):
        assert counts_of(store, settings)[:, 1, 0, -2].tolist() == list(range(200))


def test_numbers_match_by_bin_and_vectors_by_value_and_a_gap_matches_nothing(tmp_path):
    ads = shown(24, price=[1, 500, "", 1] * 6, photo=["1 0", "0 1", "", "1 1"] * 6)
    features = {"price": "number", "photo": "vector"}
    store = prepared(tmp_path, {"shown": ads}, features=features, history={"features": list(features), "delay": "0s"})
    assert counts_of(store)[4:8, 1:3, 0, -2].tolist() == [[2, 1], [1, 1], [0, 0], [3, 1]]


def test_a_number_outcome_is_summed_from_both_ends_of_its_range(tmp_path):
    ads = shown(24, click=[0] * 24, watched=[9, 9, 0, ""] * 6)
    store = prepared(tmp_path, {"shown": ads}, history={"outcomes": {"watched": "number"}, "delay": "0s"})
    assert counts_of(store)[4, 0, :3, -2].tolist() == [4, 2, 1]


def test_each_event_is_summed_once_however_many_rows_see_it(tmp_path, monkeypatch):
    summed, running = [], totals._accumulate
    monkeypatch.setattr(
        totals, "_accumulate", lambda *arguments: summed.append(len(arguments[1])) or running(*arguments)
    )
    monkeypatch.setattr(log_counts, "_PART", 100)
    ads = shown(3000, item=[0, 1, 2] * 1000)
    counts_of(prepared(tmp_path, {"shown": ads}, history={"delay": "0s"}, calendar=[]))
    assert summed == [2999, 2999]


def test_a_state_has_room_for_twice_the_values_that_users_meet(tmp_path):
    ads = shown(500, item=[i % 90 for i in range(500)])
    store = prepared(tmp_path, {"shown": ads}, history={"delay": "0s"})
    assert fit(store, resolve(STREAMING)).capacities == {"item": 180, "@hour": 24, "@weekday": 7}
    assert fit(store, resolve({"model.encoder": "joint"})).capacities == {}
