"""Dates that are written as numbers, and zero-padded amounts and codes."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection import select
from hetero_mmoe.selection.inputs import open_table
from hetero_mmoe.selection.mrmr import load
from hetero_mmoe.selection.settings import SelectionSettings

RANDOM = np.random.default_rng(0)
ROWS = 900
AGO = RANDOM.integers(700, size=ROWS)
DAYS = pd.Timestamp("2024-09-30") - pd.to_timedelta(AGO, "D")
SECONDS = (DAYS - pd.Timestamp("1970-01-01")).days.to_numpy() * 86_400
SERIALS = (DAYS - pd.Timestamp("1899-12-30")).days.to_numpy()
MONTHS = DAYS.to_period("M").to_timestamp()
Y = 1 * (RANDOM.random(ROWS) < expit(1 - AGO / 200))


def read(name, cells, target=Y, **options):
    """Returns a column's kind, its values, and the notices."""
    settings = SelectionSettings(**options)
    loaded = load(open_table({name: list(cells)}, target, settings), settings)
    reading = loaded.extent.reading
    kind = "categories" if 0 in reading.categories else "dates" if 0 in reading.times else "numbers"
    return kind, np.concatenate(loaded.blocks.reduce(lambda block: [block.values[0]])), loaded.notices


@pytest.mark.parametrize("as_numbers", [False, True])
@pytest.mark.parametrize("pattern", ["%y%m%d", "%d%m%y", "%m%d%y", "%d%m%Y", "%m%d%Y", "%Y%m%d%H", "%Y%m", "%m%Y"])
def test_dates_of_digits_are_read_with_or_without_their_leading_zero(pattern, as_numbers):
    cells = DAYS.strftime(pattern)
    kind, values, (notice,) = read("LastOrderDate", cells.astype(int) if as_numbers else cells)
    assert kind == "dates" and "is read as dates" in notice
    np.testing.assert_array_equal(values.astype("datetime64[s]"), DAYS if "%d" in pattern else MONTHS)


@pytest.mark.parametrize(
    ("name", "cells"),
    [("created_at", SERIALS), ("order_dt", SECONDS), ("last_seen", SECONDS * 1000), ("event_time", SECONDS * 10**6)],
)
def test_day_numbers_and_epoch_times_are_dates(name, cells):
    kind, values, _ = read(name, [0, *cells[1:]])
    assert kind == "dates"
    np.testing.assert_array_equal(values, [np.nan, *SECONDS[1:]])


@pytest.mark.parametrize("pattern", ["%Y-%m", "%m/%Y"])
def test_months_are_dates(pattern):
    np.testing.assert_array_equal(read("x", DAYS.strftime(pattern))[1].astype("datetime64[s]"), MONTHS)


def test_a_slip_is_a_gap_and_is_counted():
    _, values, notices = read("date", ["31022024", *DAYS.strftime("%d%m%Y")[1:]])
    assert np.isnan(values).sum() == 1 and notices[1].endswith("gaps: 1.")


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("last_order_date", AGO),
        ("last_order_date", np.where(AGO > 600, 99_999, AGO)),
        ("birth_date", DAYS.year),
        ("spend_to_date", SERIALS),
        ("seconds_since_order_date", AGO * 86_400),
        ("last_salary", SERIALS),
        ("last_order", AGO * 100),
        ("candidate", SERIALS),
        ("x", SECONDS),
    ],
)
def test_honest_numbers_stay_as_they_are(name, cells):
    kind, values, notices = read(name, cells)
    assert (kind, notices) == ("numbers", [])
    np.testing.assert_array_equal(values, cells)


@pytest.mark.parametrize(
    ("name", "cells", "advice"),
    [
        ("order_date", DAYS.strftime("%Y%j"), "write them like 2024-04-26"),
        ("order_date", MONTHS.strftime("%d%m%Y"), "set `dates` to day_first or month_first"),
        ("order_date", MONTHS.strftime("%y%m%d"), "Write them like 2024-04-26"),
        ("last_order", SERIALS, "end its name with `_date`"),
    ],
)
def test_a_doubtful_column_is_refused_with_advice_that_works(name, cells, advice):
    with pytest.raises(InputError, match=f"'{name}' has values.*{advice}.*`numeric`.*`categorical`"):
        read(name, cells)
    assert read(name, cells, numeric=name)[0] == "numbers"
    assert read(name, cells, categorical=name)[0] == "categories"
    if "`dates`" in advice:
        np.testing.assert_array_equal(read(name, cells, dates="day_first")[1].astype("datetime64[s]"), MONTHS)
    if "_date" in advice:
        np.testing.assert_array_equal(read(f"{name}_date", cells)[1], SECONDS)


def test_files_that_each_hold_one_day_are_settled_together(tmp_path):
    for day in range(1, 29):
        pd.DataFrame({"date": f"2402{day:02}", "y": [day, day + 0.5]}).to_csv(tmp_path / f"{day}.csv", index=False)
    assert "written as YYMMDD" in select(tmp_path, "y", 1).notices[0]


def padded(values):
    return [f"{value:06}" for value in values]


PLACES = AGO // 10
BY_PLACE = 1 * (RANDOM.random(ROWS) < expit(RANDOM.normal(0, 1.5, 70))[PLACES])


@pytest.mark.parametrize(
    ("name", "values", "target", "kind"),
    [
        ("spend", PLACES, BY_PLACE, "numbers"),
        ("postcode", AGO, Y, "categories"),
        ("x", AGO * 7, BY_PLACE, "numbers"),
        ("x", PLACES, Y, "numbers"),
        ("x", PLACES, BY_PLACE, "categories"),
        ("x", AGO // 100, Y, "categories"),
    ],
)
def test_padded_digits_go_by_the_evidence_and_can_be_overruled(name, values, target, kind):
    found, _, (notice,) = read(name, padded(values), target)
    assert found == kind and f"'{name}' has leading zeros, and is read as {kind}" in notice
    assert read(name, padded(values), target, categorical=name)[::2] == ("categories", [])
    found, numbers, notices = read(name, padded(values), target, numeric=f"{name[0]}*")
    assert (found, numbers.tolist(), notices) == ("numbers", values.tolist(), [])


def test_numeric_overrules_a_compact_date_and_is_checked():
    assert read("x", DAYS.strftime("%Y%m%d").astype(int), numeric="x")[0] == "numbers"
    with pytest.raises(InputError, match="`numeric` names 'z'"):
        read("x", AGO, numeric="z")
    with pytest.raises(InputError, match="both"):
        read("x", AGO, numeric="x", categorical="x")
