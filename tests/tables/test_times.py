import datetime
import re

import numpy as np
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.times import DAY, HOUR, MINUTE, SECOND
from tests.tables.reading import chunk


def utc(text):
    return np.datetime64(text, "us").astype(int)


@pytest.mark.parametrize(
    "cell",
    [
        *(1700000000, 1700000000000, 1700000000.0, "1700000000", "2023-11-14 16:13:20", "2023-11-14T22:13:20Z"),
        *("2023-11-14 17:13:20.000 America/New_York", "2023-11-14 17:13:20 EST", "2023-11-14 16:13:20 CST"),
        *("2023-11-14T23:13:20+01:00[Europe/Paris]", "2023-11-14 22:13:20 +0000 UTC", "2023-11-15 6:13:20 GMT+8"),
        *("2023-11-14 22:13:20.000000000", "2023-11-15 03:43:20+0530", "Nov 14, 2023 5:13:20 PM America/New_York"),
    ],
)
def test_spellings_of_one_time(cell):
    timezone = "UTC" if str(cell).endswith("0" * 9) else "America/Chicago"
    assert chunk([cell], timezone=timezone).times("x").earliest.tolist() == [1700000000 * SECOND]


@pytest.mark.parametrize("cell", ["03/04/2024", "", "2024-02-31", "2024-03-10 10:00 CST", "2024-03-10 10:00 ../x", "x"])
def test_doubtful_times_are_refused(cell):
    with pytest.raises(InputError, match="row 2"):
        chunk(["2024-03-10", cell]).times("x")


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("20240304", "2024-03-04"),
        ("24030800", "2024-03-08"),
        ("14102101", "2014-10-21T01"),
        ("2024031018", "2024-03-10T18"),
        (202403101830, "2024-03-10T18:30"),
        ("20240310183005", "2024-03-10T18:30:05"),
        ("45364.4375", "2024-03-13T10:30"),
    ],
)
def test_the_advised_format_reads_the_cell(cell, meant):
    with pytest.raises(InputError) as refused:
        chunk([cell]).times("x")
    advised = re.search(r"`time_format` to '?([%\w]+)", str(refused.value))[1]
    assert chunk([cell], time_format=advised).times("x").earliest.tolist() == [utc(meant)]


@pytest.mark.parametrize(
    ("cell", "time_format", "span"),
    [
        ("2024-03-10", None, DAY),
        ("25 Mar 2024", None, DAY),
        (datetime.date(2024, 3, 10), None, DAY),
        (45364, "days", DAY),
        ("24031018", "%y%m%d%H", HOUR),
        ("2024-03-10 18:30+01:00", None, MINUTE),
        (1700000000, None, SECOND),
        ("2024-03-10 18:30:00.250", None, 1000),
    ],
)
def test_a_time_stands_for_the_last_unit_that_is_written(cell, time_format, span):
    assert chunk([cell], time_format=time_format).times("x").span.tolist() == [span]


def test_the_repeated_hour_has_two_readings():
    times = chunk(["2024-11-03 01:30:00", "2024-11-03 02:30:00"], timezone="America/Chicago").times("x")
    assert times.earliest.tolist() == [utc("2024-11-03T06:30"), utc("2024-11-03T08:30")]
    assert (times.latest - times.earliest).tolist() == [HOUR, 0]


def test_digits_that_end_in_a_year_are_not_sorted_as_numbers():
    with pytest.raises(InputError, match="may be a date or a count"):
        chunk(["26042024", "01052024"]).times("x")
    assert chunk(["26042024"], time_format="%d%m%Y").times("x").earliest.tolist() == [utc("2024-04-26")]
    assert len(chunk([26042024, 26045000]).times("x").earliest) == 2
