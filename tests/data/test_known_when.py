"""When events, labels and the rows of side tables become known, in training, `predict` and serving."""

import datetime

import numpy as np
import pandas as pd
import pytest

from hetero_mmoe import serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.data.clock import hour_and_weekday
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.predict import predict
from tests.logs import START, describe, history, prepared, read_csv, shown
from tests.runs import train_arguments

EVENTS = {"events": "events.csv"}
HOURLY = [f"{datetime.datetime(2024, 3, 8, 12, 0, 7) + datetime.timedelta(hours=i)}" for i in range(20)]


def events(*times):
    return {"user": ["u"] * len(times), "time": times, "item": [f"e{i}" for i in range(len(times))]}


def lengths(store):
    return store.history_lengths(slice(None)).tolist()


@pytest.mark.parametrize("day", ["2024-03-08", "8 Mar 2024", "2024-03-08 00:00:00", 1709877600])
def test_a_date_is_known_from_the_end_of_that_local_day(tmp_path, day):
    files = {"shown": shown(time=HOURLY), "events": events(day)}
    assert lengths(prepared(tmp_path, files, history=EVENTS, timezone="America/Chicago")) == [0] * 12 + [1] * 8


ROUNDED = {
    "hours": lambda times: times.floor("h"),
    "quarters": lambda times: times.floor("15min"),
    "dates of another zone": lambda times: times.tz_convert("America/New_York").normalize(),
    "dates, then exact times": lambda times: times.normalize().where(np.arange(len(times)) < 400, times),
}


@pytest.mark.parametrize("rounded", ROUNDED)
@pytest.mark.parametrize("parts", [1, 20])
def test_rounded_times_are_found_however_the_table_is_cut(tmp_path, rounded, parts):
    seconds = np.sort(np.random.default_rng(0).integers(START, START + 20 * 86400, 600))
    orders = pd.DataFrame(
        {"user": range(600), "time": ROUNDED[rounded](pd.to_datetime(seconds + 300, unit="s", utc=True))}
    )
    (tmp_path / "orders").mkdir()
    for part, rows in enumerate(np.array_split(np.arange(600), parts)):
        orders.assign(item="x").iloc[rows].to_parquet(tmp_path / f"orders/{part:02}")
    ads = shown(1200, user=list(range(600)) * 2, time=np.r_[seconds, seconds + 90000].tolist())
    store = prepared(tmp_path, {"shown": ads}, history={"events": "orders"})
    first = np.unique(store.impressions["user"], return_index=True)[1]
    assert not store.history_lengths(first).any()
    assert sum(lengths(store)) == 600


def test_rows_with_only_a_date_see_the_day_before_at_its_own_time(tmp_path):
    files = {"shown": shown(time=[f"2024-03-{i:02}" for i in range(1, 21)]), "events": events("2024-03-02")}
    store = prepared(tmp_path, files, history=EVENTS)
    assert lengths(store) == [0, 0] + [1] * 18
    assert store.events["time"][1] == store.impressions["time"][1]


def test_an_event_in_seconds_is_not_seen_within_its_second(tmp_path):
    files = {"shown": shown(time=[START * 1000 + 100 * i for i in range(20)]), "events": events(START)}
    assert lengths(prepared(tmp_path, files, history=EVENTS)) == [0] * 10 + [1] * 10


def test_the_repeated_hour_lets_no_later_event_in(tmp_path, capsys):
    times = [f"2024-11-03 {hour}:{minute}:07" for hour in ("00", "01", "01", "02", "03") for minute in (10, 20, 30, 40)]
    keys = {"history": {"delay": "0s"}, "timezone": "America/Chicago"}
    assert lengths(prepared(tmp_path, {"shown": shown(time=times)}, **keys)) == [0, 1, 2, 3, *[4] * 8, *range(12, 20)]
    main(["prepare", f"--data={tmp_path}/dataset.yaml"])
    assert "8 times lie in the repeated hour" in capsys.readouterr().out


def test_local_hours_follow_daylight_saving():
    times = np.array(["2024-03-09T12:00", "2024-03-10T12:00"], "M8[us]").astype(int)
    assert np.array(hour_and_weekday(times, "America/Chicago")).tolist() == [[6, 7], [5, 6]]


@pytest.mark.parametrize(
    ("task", "delay", "first_to_know", "rule"),
    [
        ({}, {}, 13, "click after a day"),
        ({}, {"delay": "0s"}, 1, "click at once"),
        ({}, {"delay": "5h"}, 3, "click after `history.delay`, 5h"),
        ({"window": "7h"}, {}, 4, "click after its window of 7h"),
        ({"time": "at"}, {}, 5, "click at its at"),
        ({"time": "never"}, {}, 13, "1 positive labels have no time"),
        ({"time": "never", "window": "7h"}, {}, 4, "1 positive labels have no time"),
    ],
)
def test_when_an_earlier_impressions_outcome_is_known(tmp_path, capsys, task, delay, first_to_know, rule):
    ads = shown(
        time=[START + 7200 * i for i in range(20)],
        click=[1] + [0] * 19,
        at=[START + 30000] + ["", "9999-12-31"] * 9 + [""],
    )
    files, tasks = {"shown": ads | {"never": [""] * 20}}, {"click": {"label": "click"} | task}
    store = prepared(tmp_path, files, history={"from_impressions": True} | delay, tasks=tasks)
    knows = ["click" in history(store, row, "engagement") for row in range(20)]
    assert knows == [False] * first_to_know + [True] * (20 - first_to_know)
    main(["prepare", f"--data={tmp_path}/dataset.yaml"])
    assert rule in capsys.readouterr().out


def test_outcome_columns_wait_too_and_the_impression_itself_does_not(tmp_path):
    ads = shown(time=[START + 7200 * i for i in range(20)], stay=list(range(20)))
    store = prepared(tmp_path, {"shown": ads}, history={"outcomes": {"stay": "id"}})
    assert history(store, 2) == ["i0", "i1"]
    assert [x for x in history(store, 14, "f1") if x] == ["0", "1"]


def test_a_training_label_that_became_known_during_validation_does_not_count(tmp_path):
    ads = shown(at=[START + 60 * i + 200 for i in range(20)])
    store = prepared(tmp_path, {"shown": ads}, tasks={"click": {"label": "click", "time": "at"}})
    assert np.flatnonzero(~store.impressions["final"][:, 0]).tolist() == [13, 15]


def test_a_label_dated_on_the_day_when_validation_starts_is_not_final(tmp_path):
    days = [f"2024-03-{day:02}" for day in range(1, 21)]
    ads = shown(time=[f"{day} 09:00:07" for day in days], at=days)
    split = {"valid": "2024-03-16 12:00", "test": "2024-03-19"}
    store = prepared(tmp_path, {"shown": ads}, tasks={"click": {"label": "click", "time": "at"}}, split=split)
    assert np.flatnonzero(~store.impressions["final"][:, 0]).tolist() == [15]


@pytest.mark.parametrize("keys", [{"features": {"at": "number"}}, {"history": {"outcomes": {"click": "id"}}}])
def test_a_tasks_time_or_label_is_no_input(tmp_path, keys):
    with pytest.raises(InputError, match="Remove it"):
        prepared(tmp_path, {"shown": shown(at=[START] * 20)}, tasks={"a": {"label": "click", "time": "at"}}, **keys)


@pytest.mark.parametrize("own", [True, False])
def test_day_numbers_beside_epoch_times_are_refused_until_they_are_named(tmp_path, own):
    files = {"shown": shown(time=[START + 3600 * i for i in range(20)]), "events": events(45244, 45245)}
    with pytest.raises(InputError, match=r"events\.csv, row 2.*1970.*set `time_format` to days"):
        prepared(tmp_path, files, history=EVENTS)
    table = {"history": {"events": {"path": "events.csv", "time_format": "days"}}}
    keys = table if own else {"history": EVENTS, "time_format": "days"}
    assert lengths(prepared(tmp_path, files, timezone="UTC", **keys)) == [0] * 2 + [1] * 18


def test_times_that_only_give_an_order_work(tmp_path):
    files = {"shown": shown(time=list(range(1, 21))), "events": events(1, 2, 19)}
    assert lengths(prepared(tmp_path, files, history=EVENTS)) == [0, 1] + [2] * 17 + [3]


@pytest.mark.parametrize("cut", [15, START // 10, START * 10, "1970-01-01"])
@pytest.mark.parametrize("own_part", [False, True])
def test_a_time_that_is_cut_short_is_refused_with_its_row(tmp_path, cut, own_part):
    files = (
        {"shown": shown(), "shown2": shown(1, time=[cut])} if own_part else {"shown": shown(time=[START] * 19 + [cut])}
    )
    with pytest.raises(InputError, match=f"row {1 if own_part else 20}, column 'time'.*cut short"):
        prepared(tmp_path, files, impressions="shown*.csv")


DATED = {
    "features": {"item": "id", "sales": "number"},
    "tables": [{"path": "sales.csv", "key": ["item", "region"], "time": "since"}],
    "history": {"events": "events.csv", "features": ["item", "sales"]},
}


def dated_files():
    sales = {"item": [7, 7, 7, 7], "region": ["NA", "NA", "EU", "NA"], "sales": [2, 1, 50, 3]}
    return {
        "shown": shown(item=[7] * 20, region=["NA"] * 19 + ["EU"]),
        "events": events(START + 70, START + 700) | {"item": [7, 7], "region": ["NA", "NA"]},
        "sales": sales | {"since": [START + 600, START + 60, "1970-01-01", START + 10**6]},
    }


def test_a_dated_table_is_joined_as_of_each_impression_and_event(tmp_path):
    store = prepared(tmp_path, dated_files(), **DATED)
    np.testing.assert_array_equal(store.impressions["f1"], [np.nan] * 2 + [1] * 9 + [2] * 8 + [50])
    assert store.events["f1"][1:].tolist() == [1, 2]


def test_predict_serving_and_an_export_join_as_of_the_row_too(tmp_path):
    files = dated_files()
    main(
        train_arguments(
            describe(tmp_path, files, **DATED),
            tmp_path / "w",
            **{"train.steps": 2, "model.experts": "mlp", "model.encoder": "none"},
        )
    )
    main(["export", f"--workdir={tmp_path}/w", f"--output={tmp_path}/e"])
    predict(tmp_path / "w", f"{tmp_path}/shown.csv", tmp_path / "p.csv", [f"{tmp_path}/events.csv"])
    predicted = np.array(read_csv(tmp_path / "p.csv")["p_click"], float)
    for server in map(serving.load, (tmp_path / "w", tmp_path / "e")):

        def score(row, server=server, **own):
            context = {"user": "u", "time": START + 60 * row}
            return server.score([{"item": 7, "region": "NA"} | own], context, events=files["events"])[0][0].as_py()

        for row, sales in ((5, 1), (15, 2)):
            assert score(row) == pytest.approx(predicted[row], abs=1e-6)
            assert score(row) == score(row, sales=sales) != score(row, sales=3 - sales)


@pytest.mark.parametrize(
    ("since", "keys", "message"),
    [
        ([START] * 4, {"time": "since"}, "row 2.*same 'since'"),
        ([START] * 4, {}, "row 2.*give the table a `time`"),
        ([45244, 45245, 45246, 45247], {"time": "since"}, "`time_format` to days"),
        ([START, START + 1, START, 17], {"time": "since"}, "row 4.*cut short"),
        ([START, "", START, START], {"time": "since"}, "row 2.*is not a time"),
    ],
)
def test_a_side_table_that_leaves_the_version_open_is_refused(tmp_path, since, keys, message):
    files = dated_files()
    files["sales"]["since"] = since
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, files, **DATED | {"tables": [{"path": "sales.csv", "key": ["item", "region"]} | keys]})


def test_an_empty_list_is_no_tags_and_an_empty_cell_takes_the_side_tables(tmp_path):
    files = {"shown": shown(item=[7] * 20, tags=["[]", ""] * 10), "items": {"item": [7], "tags": ["a|b"]}}
    store = prepared(tmp_path, files, features={"tags": "ids"}, tables=[{"path": "items.csv", "key": "item"}])
    assert (store.pools["f0"].take(store.impressions["f0"][:2], 2) > 0).sum(axis=1).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("users", "days", "exact", "midnight", "timezone"),
    [(18, 3, 0, 5, "UTC"), (200, 2, 0, 5, "UTC"), (200, 5, 20, 5, "UTC"), (200, 5, 0, 0, "America/Los_Angeles")],
)
def test_a_date_that_is_stored_as_another_zones_midnight_is_known_when_its_day_ends(
    tmp_path, users, days, exact, midnight, timezone
):
    dates = [START - START % 86400 + 86400 * (i % days) + 3600 * midnight for i in range(users)]
    evening = 3600 * (20 if midnight else 28) + 7
    ads = shown(users, user=range(users), time=[date + evening + i for i, date in enumerate(dates)])
    events = {"user": range(users + exact), "item": ["x"] * (users + exact)}
    events["time"] = dates + [START + 1001 * i for i in range(exact)]
    store = prepared(tmp_path, {"shown": ads, "e": events}, history={"events": "e.csv"}, timezone=timezone)
    assert not store.history_lengths(slice(None)).any()


def test_an_outcome_that_histories_would_show_before_its_label_is_refused_until_the_delay_covers_it(tmp_path):
    ads, tasks = shown(at=[START + 3 * 86400] * 20, value=[0, 25] * 10), {"click": {"label": "click", "time": "at"}}
    with pytest.raises(InputError, match=r"row 2, column 'at'.*'value'.*`history.delay`"):
        prepared(tmp_path, {"shown": ads}, tasks=tasks, history={"outcomes": {"value": "number"}})
    store = prepared(tmp_path, {"shown": ads}, tasks=tasks, history={"outcomes": {"value": "number"}, "delay": "3d"})
    assert not store.history_lengths(slice(None)).any()


def test_a_side_table_may_hold_from_1900_in_any_zone(tmp_path):
    items = {"item": ["i0"], "since": ["1900-01-01"], "price": [3]}
    keys = {"tables": [{"path": "items.csv", "key": "item", "time": "since"}], "timezone": "Asia/Kolkata"}
    store = prepared(tmp_path, {"shown": shown(), "items": items}, features={"price": "number"}, **keys)
    assert store.impressions["f0"][0] == 3


def test_a_split_may_start_with_a_point_or_a_months_name(tmp_path):
    assert prepared(tmp_path, {"shown": shown()}, split={"valid": ".1", "test": ".1"}).rows("test") == slice(18, 20)
    ads, split = (
        shown(time=[f"Mar-{day}-2024" for day in range(1, 21)]),
        {"valid": "Mar-14-2024", "test": "Mar-18-2024"},
    )
    assert prepared(tmp_path, {"shown": ads}, split=split, time_format="%b-%d-%Y").rows("valid") == slice(13, 17)
