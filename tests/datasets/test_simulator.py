import dataclasses

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from hetero_mmoe import datasets
from hetero_mmoe.config import SimulatorConfig
from hetero_mmoe.datasets import simulated, simulator
from hetero_mmoe.datasets.market import Market, Offers, Users
from hetero_mmoe.datasets.simulator import simulate
from hetero_mmoe.errors import InputError

SMALL = SimulatorConfig(users=600, stores=400, days=28)
EFFECTS = ("lasting_taste", "recency", "reordering", "habit", "crosses", "task_correlation", "temperament", "offers")


def tables(config):
    parts = list(simulate(config))
    return {name: pa.Table.from_batches([part for n, part in parts if n == name]) for name, _ in parts}


@pytest.fixture(scope="module")
def log():
    return tables(SMALL)


def test_the_seed_sets_the_log(log):
    assert tables(SMALL) == log
    assert tables(dataclasses.replace(SMALL, seed=1))["impressions"] != log["impressions"]


@pytest.mark.parametrize("offers", [False, True])
def test_labels_are_drawn_from_the_recorded_probabilities_at_realistic_rates(offers):
    log = tables(dataclasses.replace(SMALL, offers=offers))
    clicked, ordered, ctr, cto = (
        log["impressions"][c].to_numpy() for c in ("clicked", "ordered", "true_pctr", "true_pcto")
    )
    assert not ordered[clicked == 0].any()
    for labels, p in ((clicked, ctr), (ordered[clicked == 1], cto[clicked == 1])):
        assert 0.03 < labels.mean() < 0.35
        for at in (p < np.median(p), p >= np.median(p)):
            assert abs(labels[at].sum() - p[at].sum()) < 4 * np.sqrt((p * (1 - p))[at].sum())


def test_stores_have_a_long_tail_and_new_ones_arrive(log):
    stores, time = (log["impressions"][c].to_numpy() for c in ("store_id", "time_ms"))
    counts = np.sort(np.unique(stores, return_counts=True)[1])
    assert counts[-40:].sum() > 0.4 * counts.sum()
    assert set(stores[time > np.quantile(time, 0.9)]) - set(stores[time < np.quantile(time, 0.8)])
    assert set(log["events"]["action"].to_pylist()) == {"click", "add_to_cart", "order"}


def test_a_click_on_an_ad_is_an_event_after_the_ad(log):
    clicks = {}
    for event in log["events"].to_pylist():
        clicks.setdefault((event["user_id"], event["store_id"]), []).append(event["time_ms"])
    for ad in log["impressions"].filter(pa.compute.field("clicked") == 1).to_pylist():
        assert any(0 < time - ad["time_ms"] < 900_000 for time in clicks[ad["user_id"], ad["store_id"]])


@pytest.mark.parametrize("effect", EFFECTS)
def test_each_switch_changes_the_probabilities_by_itself(effect):
    def logits(**switches):
        config, random = (
            dataclasses.replace(SMALL, **dict.fromkeys(EFFECTS, False) | switches),
            np.random.default_rng(0),
        )
        life, who = simulator._Life(config, Market(config, random), Users(0, 50, random), random), np.arange(50)
        life._engage(who, who, np.zeros(50, int), who % 2 == 0)
        return life._logits(who, np.tile(who, (50, 1)), np.full(50, 10**9), day=3, meal=2)

    (click, order), (plain_click, plain_order) = logits(**{effect: True}), logits()
    changed = (not np.array_equal(click, plain_click), not np.array_equal(order, plain_order))
    assert changed == {"task_correlation": (False, True), "temperament": (True, True)}.get(effect, (True, False))


def test_task_correlation_can_be_switched_off(log):
    def correlation(impressions):
        return np.corrcoef([logit(impressions[c].to_numpy()) for c in ("true_pctr", "true_pcto")])[0, 1]

    assert correlation(log["impressions"]) > 0.5
    assert abs(correlation(tables(dataclasses.replace(SMALL, task_correlation=False))["impressions"])) < 0.15


def test_an_offer_rises_at_once_fades_and_ends():
    offers = Offers(SMALL, np.random.default_rng(0))
    appeal = np.stack([offers.compute_appeal(day) for day in range(SMALL.days)])
    today = appeal[1:]
    yesterday = appeal[:-1]
    begun = today[(yesterday == 0) & (today > 0)]
    assert 0.8 < begun.min() < begun.max() <= 2
    goes_on = (yesterday > 0) & (today > 0)
    assert np.median(today[goes_on] / yesterday[goes_on]) == pytest.approx(0.5 ** (1 / 4))
    assert ((yesterday > 0) & (today == 0)).sum() == pytest.approx(len(begun), rel=0.2)
    # Offers of six days every four weeks cover a fifth of the stores, also on the first day.
    assert (appeal > 0).mean(axis=1) == pytest.approx(0.2, abs=0.07)


def test_the_tables_of_stores_and_users_do_not_tell_of_offers(log):
    with_offers = tables(dataclasses.replace(SMALL, offers=True))
    assert with_offers["stores"] == log["stores"]
    assert with_offers["users"] == log["users"]
    assert with_offers["impressions"].schema == log["impressions"].schema


def count_other_users_ads(ads, days):
    """Returns the clicks and impressions of each ad's store among other users, in the `days` before the ad."""

    def count(keys):
        groups = ads.groupby(keys).ngroup().to_numpy()
        # One sorted number for a group and a time, so that a row's window is a range of rows.
        position = groups * 10**13 + ads.time_ms.to_numpy()
        order = np.argsort(position)
        first, last = np.searchsorted(position[order], [position - days * 86_400_000, position])
        clicks = np.r_[0, ads.clicked.to_numpy()[order].cumsum()]
        return np.stack([clicks[last] - clicks[first], last - first])

    return count(["store_id"]) - count(["store_id", "user_id"])


def measure_gain_of_recent_rate(config):
    """Returns the log-likelihood that a store's recent click rate adds to its lifelong one. Chance gives about 0.5."""
    ads = tables(config)["impressions"].to_pandas()
    prior = 20  # impressions
    clicks, shown = count_other_users_ads(ads, config.days)
    lifelong = (clicks + prior * ads.clicked.mean()) / (shown + prior)
    clicks, shown = count_other_users_ads(ads, 2)
    recent = (clicks + prior * lifelong) / (shown + prior)

    def fit(*rates):
        features = logit(np.column_stack(rates))
        model = LogisticRegression(C=100, tol=1e-8).fit(features, ads.clicked)
        return -log_loss(ads.clicked, model.predict_proba(features), normalize=False)

    return fit(lifelong, recent) - fit(lifelong)


def test_only_with_offers_does_the_recent_rate_among_other_users_predict_a_click():
    config = SimulatorConfig(users=3000, stores=100)
    assert measure_gain_of_recent_rate(config) < 5
    assert measure_gain_of_recent_rate(dataclasses.replace(config, offers=True)) > 50


def test_csv_and_parquet_give_the_same_store(tmp_path):
    config = dataclasses.replace(SMALL, users=50)
    text, typed = (datasets.load(str(simulated.write(config, tmp_path / kind, kind))) for kind in ("csv", "parquet"))
    for name, column in typed.impressions.items():
        np.testing.assert_array_equal(text.impressions[name], column)
    with pytest.raises(InputError, match="not an empty folder"):
        simulated.write(config, tmp_path / "csv", "csv")
