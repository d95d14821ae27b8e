import numpy as np
import pytest
from scipy.special import logit

from hetero_mmoe.leaks.columns import Column
from hetero_mmoe.leaks.rates import find_label_statistics, is_made_from_labels


def log_of(seed, ads, rows, rate, spread=0):
    """Each row's ad and label, and each ad's true rate. Popularity has a long tail."""
    random = np.random.default_rng(seed)
    popularity = random.pareto(2, ads) + 0.3
    ad = random.choice(ads, rows, p=popularity / popularity.sum())
    truth = np.clip(rate * np.exp(spread * random.normal(size=ads)), 0, 0.95)
    return ad, random.random(rows) < truth[ad], truth


SIZES = [(30, 3000, 0.5), (200, 500, 0.5), (2000, 5000, 0.5), (1000, 20_000, 0.02)]


@pytest.mark.parametrize(("ads", "rows", "rate"), SIZES)
def test_whatever_is_computed_from_an_ads_labels_is_found(ads, rows, rate):
    ad, labels, _ = log_of(0, ads, rows, rate)
    clicks, shown = np.bincount(ad, labels, ads), np.bincount(ad, minlength=ads)
    observed = clicks / np.maximum(shown, 1)
    columns = {
        "rate": observed,
        "percent": (100 * observed).round(),
        "clicks": clicks,
        "misses": shown - clicks,
        "smoothed": (clicks + 20 * rate) / (shown + 20),
        "log odds": logit((clicks + 0.5) / (shown + 1)),
        "rank": observed.argsort().argsort() * 1.0,
    }
    assert [name for name, values in columns.items() if not is_made_from_labels(values[ad], False, ad, labels)] == []


def test_a_tier_a_mean_amount_and_a_rate_over_a_longer_period_are_found():
    ad, labels, _ = log_of(0, 2000, 12_000, 0.5)
    shown = np.maximum(np.bincount(ad), 1)
    observed = (np.bincount(ad, labels) / shown)[ad]
    spend = labels * np.random.default_rng(1).lognormal(size=len(ad))
    assert is_made_from_labels(1.0 * (observed > 0.5), True, ad, labels)
    assert is_made_from_labels((np.bincount(ad, spend) / shown)[ad], False, ad, spend)
    assert is_made_from_labels(observed[::2], False, ad[::2], labels[::2])


@pytest.mark.parametrize(("ads", "rows", "rate"), [*SIZES, (12, 300, 0.5), (300, 1000, 0.01)])
def test_neither_noise_nor_the_true_rate_nor_an_earlier_periods_rate_is(ads, rows, rate):
    for seed in range(40):
        ad, labels, truth = log_of(seed, ads, rows, rate, spread=seed % 2)
        random, shown = np.random.default_rng(seed + 100), np.bincount(ad, minlength=ads)
        for values in (random.normal(size=ads), truth, random.binomial(shown, truth) * 1.0, shown * 1.0):
            assert not is_made_from_labels(values[ad], False, ad, labels)
        assert not is_made_from_labels(random.integers(5, size=ads)[ad] * 1.0, True, ad, labels)


def test_a_sample_with_one_negative_for_each_positive_blames_no_column():
    user = np.repeat(np.arange(500), 2 * np.random.default_rng(0).integers(1, 9, 500))
    assert not is_made_from_labels(np.bincount(user)[user] * 1.0, False, user, np.arange(len(user)) % 2 == 0)


def test_the_key_is_found_among_the_columns_and_a_plain_rate_needs_none():
    postcode, labels, truth = log_of(0, 200, 4000, 0.3, spread=0.5)
    responders, people = np.bincount(postcode, labels), np.bincount(postcode)
    numbers = {"percent": (100 * responders / np.maximum(people, 1)).round(1), "responders": responders, "truth": truth}
    columns = {name: Column(values[postcode], False) for name, values in numbers.items() if name != "truth"}
    target = [("the response", 1.0 * labels)]
    assert list(find_label_statistics({"percent": columns["percent"]}, target)) == ["percent"]
    columns |= {"truth": Column(truth[postcode], False), "postcode": Column(1.0 * postcode, False)}
    assert sorted(find_label_statistics(columns, target)) == ["percent", "responders"]
