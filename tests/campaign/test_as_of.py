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
