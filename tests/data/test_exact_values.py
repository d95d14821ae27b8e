import numpy as np
import pytest

from hetero_mmoe.data.exact_values import find_telling_values

ROWS, VALUES = 20_000, np.linspace(0, 1, 100, dtype=np.float32)


def found(rates, owners=lambda value: [], most=256):
    """The values that are chosen when the second of two tasks has these rates."""
    random = np.random.default_rng(0)
    value = random.integers(len(VALUES), size=ROWS)
    labels = random.random((ROWS, 2)) < np.stack([np.full(ROWS, 0.3), rates[value]], axis=1)
    cells = np.where(np.arange(ROWS) % 50, VALUES[value], np.nan)
    return find_telling_values(cells, labels, [owner.astype(np.uint64) for owner in owners(value)], most)


JUMPS = np.resize([0.2, 0.5], len(VALUES))


def test_values_whose_rates_jump_are_chosen_up_to_a_limit():
    assert found(JUMPS) == tuple(VALUES.tolist())
    assert len(found(JUMPS, most=40)) == 40
    assert found(JUMPS, most=0) == ()


@pytest.mark.parametrize("rates", [0.2 + 0.3 * VALUES, np.zeros(len(VALUES))], ids=["a slope", "no positive"])
def test_a_smooth_number_has_none(rates):
    assert found(rates) == ()


def test_a_number_that_only_names_an_item_has_none():
    assert found(JUMPS, owners=lambda value: [value + 1]) == ()


def test_rows_with_no_owner_all_count():
    assert len(found(JUMPS, owners=lambda value: [np.zeros(ROWS)])) == len(VALUES)
