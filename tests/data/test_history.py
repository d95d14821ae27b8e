import numpy as np
import pytest

from tests.logs import START, counts_of, fingerprints, history, prepared, shown

EVENTS = {"events": "events.csv"}


@pytest.mark.parametrize("seed", range(12))
def test_histories_equal_those_of_a_brute_force_search(tmp_path, seed):
    random = np.random.default_rng(seed)
    delay, from_impressions = int(random.choice([0, 1, 7])), bool(seed % 2)

    def table(prefix, rows):  # few users and instants, so ties abound
        users = random.choice(["a", "b", "7", "007", ""], rows).tolist()
        times = (START * 1000 + random.integers(40, size=rows)).tolist()
        return {"user": users, "time": times, "item": [f"{prefix}{i}" for i in range(rows)]}

    ads, events = table("ad", 60) | {"click": random.integers(2, size=60)}, table("event", int(random.integers(80)))
    settings = EVENTS | {"delay": f"{delay}ms", "from_impressions": from_impressions}
    store = prepared(tmp_path, {"shown": ads, "events": events}, history=settings)

    tables = [events, ads] if from_impressions else [events]
    past = {
        item: (user, time) for t in tables for user, time, item in zip(t["user"], t["time"], t["item"], strict=True)
    }
    assert len(store) == 60
    counts = counts_of(store, {"data.history_length": 1})
    for user, time, item in zip(ads["user"], ads["time"], ads["item"], strict=True):
        found = history(store, row := store.impressions["f0"].tolist().index(*fingerprints(item)))
        expected = [name for name, (who, when) in past.items() if user and who == user and when < time - delay]
        assert sorted(found) == sorted(expected)
        assert [past[name][1] for name in found] == sorted(past[name][1] for name in expected)
        age = min(((time - past[name][1]) / 1000 for name in expected), default=-1)
        assert counts[row, :2, 0, -2:].ravel().tolist() == pytest.approx([len(expected), age, 0, -1])


def test_ads_shown_at_one_instant_are_not_in_each_others_history(tmp_path):
    store = prepared(tmp_path, {"shown": shown(30, time=[START + i // 3 for i in range(30)])}, history={"delay": "0s"})
    assert store.history_lengths(slice(None)).tolist() == [i // 3 * 3 for i in range(30)]
    assert counts_of(store)[:, 0, 0, -2].tolist() == [i // 3 * 3 for i in range(30)]


@pytest.mark.parametrize("unit", [1, 1000])
def test_unsorted_times_one_unit_apart_are_put_in_true_order(tmp_path, unit):
    order = np.random.default_rng(0).permutation(50)
    events = {"user": ["u"] * 50, "time": (START - 99) * unit + order, "item": order}
    store = prepared(tmp_path, {"shown": shown(), "events": events}, history=EVENTS)
    assert history(store, 0) == [str(i) for i in range(50)]


def test_the_order_of_simultaneous_events_is_reproducible_and_follows_neither_id_nor_label(tmp_path):
    def order(folder, items):
        ads = shown(300, time=[START] * 200 + [START + i for i in range(1, 101)])
        ads |= {"item": [*items, *range(200, 300)], "click": [int(item < 100) for item in items] + [0, 1] * 50}
        return [int(item) for item in history(prepared(folder, {"shown": ads}, history={"delay": "0s"}), 200)]

    found = order(tmp_path / "a", range(200))
    assert found == order(tmp_path / "b", range(199, -1, -1))
    for key in (found, [item < 100 for item in found], np.argsort(np.argsort(fingerprints(*map(str, found))))):
        assert abs(np.corrcoef(np.arange(200), key)[0, 1]) < 0.25


def test_a_label_with_a_window_enters_histories_only_once_it_is_final(tmp_path):
    tasks = {"click": {"label": "click"}, "order": {"label": "order", "given": "click", "window": "150s"}}
    ads = shown(click=[1] + [0] * 19, order=[1] + [0] * 19)
    store = prepared(tmp_path, {"shown": ads}, tasks=tasks, history={"delay": "0s"})
    assert history(store, 2, "engagement") == ["click", "no outcome"]
    assert history(store, 3, "engagement") == ["click", "no outcome", "no outcome", "order"]
    order = 1 + sorted(fingerprints("click", "no outcome", "order")).index(*fingerprints("order"))
    assert counts_of(store)[:5, 0, order, -2].tolist() == [0, 0, 0, 1, 1]


def test_each_event_is_stored_once(tmp_path):
    store = prepared(tmp_path, {"shown": shown(2000)}, history={"delay": "0s"})
    assert store.history_lengths(slice(None)).sum() == 2000 * 1999 // 2
    assert sum(path.stat().st_size for path in store.path.iterdir()) < 2000 * 200
