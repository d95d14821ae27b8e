import numpy as np
import pytest

from hetero_mmoe.campaign.as_of import AsOf, anchors

TODAY = 19_800


def dates(names, today, rows=3000, seed=0):
    random = np.random.default_rng(seed)
    idle = random.exponential(40, rows)
    days = {"a": -idle, "b": -random.uniform(0, 2000, rows), "c": random.uniform(-60, 700, rows)}
    days |= {"d": random.uniform(0, 365, rows), "e": -365 * random.uniform(18, 80, rows)}
    days |= {"ContractEnd": days["d"], "f": np.r_[45, 400, 2e6, -4e4, np.nan, days["a"][5:]]}
    return {name: np.ceil(today + days[name]) for name in names}


@pytest.mark.parametrize("names", ["a", "b", "f", "ac", "bc", "bd", "bce", "cdef", ["ContractEnd", "e"]])
def test_future_and_wrong_dates_do_not_upset_it(names):
    time, found = anchors(dates(names, TODAY), None)
    later, _ = AsOf(time, found).of_new_table(dates(names, TODAY + 30, seed=1))
    assert (time, later) == pytest.approx((TODAY, TODAY + 30), abs=2)


def test_a_given_time_moves_with_the_dates_and_a_few_people_do_not_move_it_back():
    trained = AsOf(*anchors(dates("ac", TODAY), TODAY + 3))
    assert trained.of_new_table(dates("ac", TODAY + 30))[0] == TODAY + 33
    assert trained.of_new_table(dates("c", TODAY + 30))[0] == TODAY + 33
    assert trained.of_new_table(dates("ac", TODAY - 30))[0] == TODAY - 27
    assert trained.of_new_table({"a": np.array([TODAY - 90.0, TODAY - 50])})[0] == TODAY + 3


def test_dates_that_are_a_little_wrong_or_wrong_among_few_do_not_move_it():
    trained = AsOf(*anchors(dates("a", TODAY), None))
    assert (
        trained.of_new_table({"a": np.r_[dates("a", TODAY + 30)["a"], TODAY + np.array([34, 38, 42])]})[0] == TODAY + 30
    )
    assert trained.of_new_table({"a": TODAY + np.array([-40.0, -9, 3, 12, 20, 25, 28, 390])})[0] == TODAY + 28


def test_contracts_show_the_day_when_sign_ups_have_stopped():
    trained = AsOf(*anchors(first := dates(["b", "ContractEnd"], TODAY), None))
    assert trained.of_new_table(first)[0] == trained.time
    assert trained.of_new_table(first | {"ContractEnd": first["ContractEnd"] + 30})[0] == trained.time + 30
