import pytest

from hetero_mmoe import datasets
from hetero_mmoe.data import description
from tests.docs.pages import blocks
from tests.logs import history, write_csv


def test_the_drawn_timeline_is_what_the_ad_sees(here):
    def at(*clock):
        return [f"2024-03-10T{time}:00.001" if time else "" for time in clock]

    times = at("12:00", "12:30", "14:00", "15:00")
    ads = {"user": ["ann"] * 4, "at": times, "store": list("ABCD"), "ordered": [1, 0, 0, 0]}
    write_csv(here / "ads.csv", ads | {"ordered_at": at("12:40", "", "", "")})
    events = {"user": ["ann"] * 3, "at": at("11:40", "12:10", "12:27"), "store": list("xyz"), "action": list("vcv")}
    write_csv(here / "events.csv", events)
    write_csv(here / "ratings.csv", {"store": ["B", "B"], "since": at("09:00", "13:00"), "rating": [4.2, 4.6]})
    (here / "d.yaml").write_text(blocks("time", "yaml")[0] + "split: {valid: 0.25, test: 0.25}")
    store = datasets.load("d.yaml")
    assert history(store, 1) == ["x", "A", "y"]
    assert store.impressions[store.description.slot("rating")][1] == pytest.approx(4.2)
    assert history(store, 2) == ["x", "A", "y", "z", "B", "A"]


def test_the_description(here):
    (here / "shared.yaml").write_text("seed: 1")
    (here / "d.yaml").write_text(blocks("data", "yaml")[0])
    assert [task.name for task in description.load(here / "d.yaml").tasks] == ["click", "order"]
