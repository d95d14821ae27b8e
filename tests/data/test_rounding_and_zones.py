"""Times that are coarser than they look, and times whose zone nobody has named."""

import re

import numpy as np
import pandas as pd
import pytest

from hetero_mmoe import datasets, serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.data.clock import wall_clock
from hetero_mmoe.data.prepare.rounding import find_grids
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.predict import predict
from hetero_mmoe.tables.times import DAY, HOUR, MINUTE, SECOND
from hetero_mmoe.warm_start.earlier import Earlier
from tests.logs import START, describe, prepared, shown, write_csv
from tests.runs import train_arguments

EVENTS = {"events": "events.csv"}
ADS = shown(time=[START + 3607 * i for i in range(20)])


def orders_among_views(orders, views, exact, rounded):
    """Each order follows its user's only ad by a second. The views are of other users. Times are in `exact` units."""
    random = np.random.default_rng(0)
    ads = random.integers(START * 1000, (START + 30 * 86400) * 1000, 100)
    ordered = pd.to_datetime(ads[:orders] + 1000, unit="ms", utc=True).tz_convert("America/New_York")
    ordered = ordered.normalize() if rounded == "day" else ordered.tz_convert("UTC").floor(rounded)
    viewed = pd.to_datetime(random.integers(START * 1000, (START + 30 * 86400) * 1000, views), unit="ms", utc=True)
    times = np.r_[viewed.floor(exact).as_unit("ms").asi8, ordered.as_unit("ms").asi8]
    events = {"user": [*range(1000, 1000 + views), *range(orders)], "time": times.tolist()}
    events |= {"item": ["x"] * len(times), "action": ["view"] * views + ["order"] * orders}
    return {"shown": shown(100, user=range(100), time=ads.tolist()), "events": events}


@pytest.mark.parametrize(
    ("orders", "exact", "rounded", "engagement"),
    [
        (100, "ms", "min", None),
        (1, "ms", "min", None),
        (100, "s", "min", None),
        (8, "s", "min", "action"),
        (8, "ms", "h", None),
        (20, "s", "15min", None),
        (20, "ms", "s", None),
        (100, "ms", "30s", None),
        (100, "s", "20min", None),
        (30, "ms", "6h", None),
        (100, "ms", "6h", None),
        (100, "s", "2h", "action"),
        (8, "ms", "day", None),
        (8, "s", "day", "action"),
    ],
)
def test_a_few_rounded_orders_among_exact_views_are_not_seen_early(tmp_path, orders, exact, rounded, engagement):
    files = orders_among_views(orders, 3300, exact, rounded)
    store = prepared(tmp_path, files, history=EVENTS | {"engagement": engagement or ""})
    assert not store.history_lengths(slice(None)).any()


@pytest.mark.parametrize("period", ["W", "M"])
def test_orders_that_are_dated_by_their_week_or_month_are_known_from_its_end(tmp_path, period):
    periods = pd.to_datetime(START + 200_003 * np.arange(100), unit="s").to_period(period)
    orders = {"user": range(100), "item": ["x"] * 100, "time": periods.start_time.strftime("%Y-%m-%d")}
    ends = (periods + 1).start_time
    times = [*(ends - pd.Timedelta(seconds=1)), *ends]
    ads = shown(200, user=[*range(100)] * 2, time=times)
    store = prepared(tmp_path, {"shown": ads, "events": orders}, history=EVENTS, timezone="Asia/Tokyo")
    sees_the_order = store.history_lengths(slice(None)) > 0
    assert sees_the_order.sum() == 100 and not (store.impressions["time"][sees_the_order] % MINUTE).any()


def test_each_engagement_is_tested_apart_whatever_its_name(tmp_path):
    files = orders_among_views(8, 3300, "s", "min")
    files["events"]["action"][-8:] = ["order4"] * 8  # its hash ends in the same five bits as that of "view"
    store = prepared(tmp_path, files, history=EVENTS | {"engagement": "action"})
    assert not store.history_lengths(slice(None)).any()


def test_a_small_file_of_rounded_orders_after_a_large_one_of_views(tmp_path):
    files = orders_among_views(10, 8000, "s", "h")
    events = files.pop("events")
    files["e1"] = {name: cells[:8000] for name, cells in events.items()}
    files["e2"] = {name: cells[8000:] for name, cells in events.items()}
    store = prepared(tmp_path, files, history={"events": "e?.csv"})
    assert not store.history_lengths(slice(None)).any()
    assert [HOUR, 0] in store.manifest["clock"]["rounding"]["events"]


@pytest.mark.parametrize("rows", [60, 3000, 200_000])
def test_exact_seconds_with_a_rush_hour_at_midnight_are_not_taken_for_rounded(rows):
    for seed in range(20):
        random = np.random.default_rng(seed)
        seconds = 86400 * random.integers(19000, 19300, rows) + random.normal(0, 10_000, rows).astype(int)
        assert find_grids(np.array_split(seconds * SECOND, 3), "America/Chicago") == {(SECOND, 0)}


def test_made_up_times_that_all_start_on_the_hour_are_only_as_round_as_their_step():
    times = np.concatenate([19000 * DAY + MINUTE * np.arange(length) for length in range(100, 400)])
    assert find_grids([times], "UTC") == {(MINUTE, 0)}


def test_a_time_without_seconds_is_a_minute_long_whatever_the_other_times_have(tmp_path):
    ads = shown(time=[f"2024-03-08 12:{second // 60:02}:{second % 60:02}" for second in range(5, 200, 10)])
    events = {"user": ["u", "other"], "time": ["2024-03-08 12:00", "2024-03-08 11:00:00.250"], "item": ["a", "b"]}
    store = prepared(tmp_path, {"shown": ads, "events": events}, history=EVENTS)
    assert store.history_lengths(slice(None)).tolist() == [0] * 6 + [1] * 14


def local(times, zone="America/Chicago"):
    return pd.to_datetime(times, unit="s", utc=True).tz_convert(zone).strftime("%Y-%m-%d %H:%M:%S").tolist()


LATER = [time + 5 for time in ADS["time"]]
ORDERS = {"user": ADS["user"], "item": ADS["item"], "time": LATER}
DATED = {"tables": [{"path": "stores.csv", "key": "item", "time": "time"}]}
MIXED = {
    "local events": ({"shown": ADS, "events": ORDERS | {"time": local(LATER)}}, {}),
    "local impressions": ({"shown": ADS | {"time": local(ADS["time"])}, "events": ORDERS}, {}),
    "a later row": ({"shown": ADS, "events": ORDERS | {"time": LATER[:10] + local(LATER[10:])}}, {}),
    "a side table": ({"shown": ADS, "events": ORDERS, "stores": ORDERS | {"time": local(LATER)}}, DATED),
    "a label's time": (
        {"shown": ADS | {"at": local(LATER)}, "events": ORDERS},
        {"tasks": {"click": {"label": "click", "time": "at"}}},
    ),
}


@pytest.mark.parametrize("case", MIXED)
def test_local_times_beside_epoch_times_are_refused_until_the_zone_is_written(tmp_path, case):
    files, keys = MIXED[case]
    store = prepared(tmp_path, files, history=EVENTS, timezone="America/Chicago", **keys)
    assert store.history_lengths(slice(None)).tolist() == list(range(20))
    prepared(tmp_path, files, history=EVENTS, timezone="UTC", **keys)  # whose store must not be taken from the cache
    with pytest.raises(InputError, match=r"row \d+, column '(time|at)'.*add `timezone: America/Chicago`"):
        prepared(tmp_path, files, history=EVENTS, **keys)


def test_one_tables_zone_is_enough_and_local_times_alone_need_none(tmp_path):
    files, _ = MIXED["local events"]
    own_zone = {"events": {"path": "events.csv", "timezone": "America/Chicago"}}
    all_local = files | {"shown": ADS | {"time": local(ADS["time"])}}
    for store in (
        prepared(tmp_path / "a", files, history=own_zone),
        prepared(tmp_path / "b", all_local, history=EVENTS),
    ):
        assert store.history_lengths(slice(None)).tolist() == list(range(20))


def test_a_date_with_no_zone_beside_epoch_times_is_known_when_it_is_over_everywhere(tmp_path):
    events = {"user": ["u"], "item": ["x"], "time": ["2023-11-14"]}
    store = prepared(tmp_path, {"shown": ADS, "events": events}, history=EVENTS)
    first_to_see = store.history_lengths(slice(None)).argmax()
    assert local(ADS["time"][first_to_see : first_to_see + 1], "UTC") == ["2023-11-15 12:14:58"]


@pytest.mark.slow
def test_a_trained_model_refuses_files_of_the_other_kind_and_the_advice_works(tmp_path):
    data = describe(tmp_path, {"shown": ADS, "events": ORDERS}, history=EVENTS)
    main(train_arguments(data, tmp_path / "w", **{"train.steps": 2}))
    for name, times in {"local": local(LATER), "offset": [f"{time}-06:00" for time in local(LATER)]}.items():
        write_csv(tmp_path / f"{name}.csv", ORDERS | {"time": times})

    def scores(events):
        predict(tmp_path / "w", f"{tmp_path}/shown.csv", tmp_path / "p.csv", [f"{tmp_path}/{events}.csv"])
        return (tmp_path / "p.csv").read_text()

    with pytest.raises(InputError, match="add the offset to each time"):
        scores("local")
    assert scores("offset") == scores("events")
    # That epoch second also reads as the 12th hour of 1 January 2017.
    assert len(serving.load(tmp_path / "w").score([{"item": "i1"}], {"user": "u", "time": 1701010112})) == 1


def test_a_day_with_dates_only_may_follow_a_log_of_epoch_times(tmp_path):
    monday = prepared(tmp_path / "monday", {"shown": ADS, "events": ORDERS}, history=EVENTS)
    day = shown(100, user=range(100), time=["2023-11-20"] * 100)
    data = describe(tmp_path / "tuesday", {"shown": day, "events": day}, history=EVENTS)
    tuesday = datasets.load(str(data), earlier=Earlier(monday, "model", has_learned=True))
    assert tuesday.description.has_zone and not tuesday.history_lengths(tuesday.rows("test")).any()


def test_writing_utc_does_not_make_it_other_data(tmp_path):
    files = {"shown": ADS, "events": ORDERS}
    stores = [prepared(tmp_path, files, history=EVENTS, timezone=zone) for zone in (None, "UTC")]
    assert stores[0].manifest["fingerprint"] == stores[1].manifest["fingerprint"]


def printed(capsys, folder, files, **keys):
    main(["prepare", f"--data={describe(folder, files, **keys)}"])
    return capsys.readouterr().out


def test_prepare_prints_every_assumption_about_time(tmp_path, capsys):
    files = orders_among_views(100, 3300, "ms", "min") | {"items": {"item": ["i1"], "price": [1]}}
    files["stores"] = {"item": ["i1"], "time": [START], "rating": [4]}
    tables = [{"path": "items.csv", "key": "item"}, *DATED["tables"]]
    said = printed(capsys, tmp_path, files, history=EVENTS | {"delay": "5m"}, tables=tables)
    for assumption in (
        "No `timezone` is written: hours and weekdays are in UTC",
        "times may be rounded to 1m",
        "The split is by time",
        "An event is known 5m after its time",
        "No `window` or `time` is given for click",
        "items.csv has no `time`",
        "stores.csv is dated",
    ):
        assert assumption in said


def sessions(time):
    return {"user": [i // 5 for i in range(500)], "item": [i % 7 for i in range(500)], "time": time}


NEXT = {"impressions": None, "features": None, "item": "item", "tasks": {"next": {"kind": "next_item"}}}
DAYS = [f"2024-03-{1 + i // 25:02}" for i in range(500)]


@pytest.mark.parametrize(
    ("files", "keys", "cause"),
    [
        ({"events": sessions([*DAYS[:4], "2024-03-02", *DAYS[5:]])}, NEXT, "99.8% .* 'time' has only dates"),
        ({"events": sessions(range(500)) | {"user": range(500)}}, NEXT, "Most values of 'user' have one row"),
        ({"shown": ADS, "events": ORDERS | {"user": ["U-1"] * 20}}, {}, "The events are of other users"),
        ({"shown": ADS, "events": ORDERS}, {"history": EVENTS | {"delay": "7d"}}, "within `history.delay`, 7d"),
        ({"shown": ADS, "events": ORDERS | {"time": [START + 10**6] * 20}}, {}, "later than their rows"),
    ],
)
def test_nearly_empty_histories_are_explained(tmp_path, capsys, files, keys, cause):
    warnings = [
        x for x in printed(capsys, tmp_path, files, **{"history": EVENTS} | keys).split("\n") if "history." in x
    ]
    assert re.search(f"Warning: .*{cause}", "\n".join(warnings))


@pytest.mark.parametrize(("zone", "day"), [("America/Chicago", "2024-03-09"), ("Australia/Lord_Howe", "2024-04-05")])
def test_one_time_alone_has_its_local_hour_also_on_the_day_that_the_clocks_change(zone, day):
    stamps = pd.date_range(day, periods=3 * 48, freq="30min", tz="UTC", unit="us")
    expected = stamps.tz_convert(zone).tz_localize(None).asi8
    assert [wall_clock(time, zone)[0] for time in stamps.asi8[:, None]] == expected.tolist()
