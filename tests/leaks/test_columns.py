import numpy as np
import pytest
from scipy.special import expit

from hetero_mmoe.leaks.columns import Column, find_leaks

ROWS = 4000
FOLDS = np.arange(ROWS) % 6


def leak(values, y, is_category):
    return find_leaks([Column(values, is_category)], y, FOLDS).get(0)


def is_sure(values, y, is_category):
    found = leak(values, y, is_category)
    return bool(found and found.is_sure)


def drawn(rate):
    random = np.random.default_rng(0)
    return random, random.random(ROWS) < rate, random.random(ROWS), random.normal(size=ROWS)


@pytest.mark.parametrize("rate", [0.03, 0.15, 0.5])
def test_columns_that_give_the_outcome_away(rate):
    random, y, lot, noise = drawn(rate)
    columns = {
        "a reason that most churners gave": (np.where(y & (lot < 0.8), random.integers(5, size=ROWS), np.nan), True),
        "the same, with slips": (np.where(lot < np.where(y, 0.8, 0.004), 1, np.nan), True),
        "a status that under half have": (np.where(lot < np.where(y, 0.4, 0.0003), 9.0, noise > 0), True),
        "a status": (np.where(y & (lot < 0.6), 9.0, random.integers(3, size=ROWS)), True),
        "the next renewal of those who stay": (np.where(~y & (lot < 0.9), noise, np.nan), False),
        "a refund that some got": (np.where(y & (lot < 0.3), np.exp(noise), 0), False),
        "days idle, which define churn": (np.where(y, 90 + 90 * lot, 90 * lot), False),
        "the same for most": (np.where(y & (noise < 0.5), 90 + 90 * lot, 90 * lot), False),
        "a noisy copy": (y + noise / 5, False),
    }
    assert [name for name, (values, is_category) in columns.items() if not is_sure(values, y, is_category)] == []


@pytest.mark.parametrize("rate", [0.03, 0.15, 0.5])
def test_strong_honest_columns(rate):
    random, y, lot, noise = drawn(rate)
    columns = {
        "an AUC of 0.96": (2.5 * y + noise, False),
        "a count": (random.poisson(np.where(y, 6, 1)) * 1.0, False),
        "a flag": (1.0 * (lot < np.where(y, 0.7, 0.04)), False),
        "a telling gap": (np.where(lot < np.where(y, 0.8, 0.1), np.nan, noise), False),
        "a contract that nobody can leave": (np.where(~y & (lot < 0.3), 2.0, noise > 0), True),
        "names": (np.arange(ROWS) * 1.0, True),
    }
    assert [name for name, (values, is_category) in columns.items() if is_sure(values, y, is_category)] == []


def test_a_steep_effect_and_large_effects_of_levels_are_honest():
    random, _, lot, x = drawn(0)
    level = random.integers(300, size=ROWS)
    assert not is_sure(x, lot < expit(5 * x - 2), False)
    for spread in (2.5, 10):
        assert not is_sure(level * 1.0, lot < expit(random.normal(0, spread, 300))[level], True)


def test_a_reason_is_found_among_few_responders_and_beside_customers_who_came_back():
    _, y, lot, _ = drawn(0.004)
    assert is_sure(np.where(y & (lot < 0.8), 1, np.nan), y, True)
    _, y, lot, _ = drawn(0.15)
    assert is_sure(np.where(lot < np.where(y, 0.8, 0.025), 1, np.nan), y, True)


def test_long_contracts_that_nobody_leaves_are_only_suspect():
    _, _, lot, noise = drawn(0)
    assert not leak(np.digitize(noise, [-0.6, 0.5]) * 1.0, lot < np.where(noise < -0.6, 0.35, 0.001), True).is_sure


def test_a_group_of_one_class_that_follows_from_an_honest_column_is_honest():
    random, _, lot, noise = drawn(0)
    age = random.integers(80, size=ROWS) * 1.0
    single = lot < np.where(age < 18, 1, 0.1 + 0.8 * np.exp((18 - age) / 8))
    is_child = Column(1.0 * (age < 18), True)
    wedding = Column(np.where(~single & (noise < 1), noise, np.nan), False)
    assert find_leaks([is_child], single, FOLDS)[0].is_sure
    assert list(find_leaks([Column(age, False), is_child, wedding], single, FOLDS)) == [2]


def test_leaks_do_not_explain_each_other():
    _, y, lot, noise = drawn(0.15)
    refund = np.where(y & (lot < 0.5), np.exp(noise), 0)
    assert list(find_leaks([Column(refund, False), Column(refund / 5, False)], y, FOLDS)) == [0, 1]


def test_a_column_that_only_a_common_outcome_fills_in_is_a_leak_and_a_contract_is_not():
    _, y, lot, noise = drawn(0.8)
    assert is_sure(np.where(y & (lot < 0.5), noise, np.nan), y, False)
    assert is_sure(np.where(y & (lot < 0.5), np.exp(noise), 0), y, False)
    assert not is_sure(1.0 * (y & (lot < 0.5)), y, True)


def test_a_segment_that_mostly_responds_stays():
    _, _, lot, noise = drawn(0)
    is_regular = noise > 1.9
    y = lot < np.where(is_regular, 0.8, 0.018)
    assert not is_sure(1.0 * is_regular, y, True)
    assert not is_sure(np.where(is_regular, noise, np.nan), y, False)
    has_seats = noise > 0.8
    assert not is_sure(1.0 * has_seats, has_seats & (lot < 0.85), True)
