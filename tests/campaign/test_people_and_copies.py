"""Tables whose rows are not independent. Where the labels are coin flips, the test AUC must be within noise of 0.5."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.special import expit

from hetero_mmoe import datasets
from hetero_mmoe.campaign import pipeline, report
from hetero_mmoe.campaign.effects import effects_of
from hetero_mmoe.campaign.outcome import Outcome
from hetero_mmoe.campaign.study import read_and_split, study
from hetero_mmoe.studies.resampling import cluster_keys
from tests.campaign.pipelines import describe_column
from tests.runs import ROOT

sys.path.append(str(ROOT / "experiments"))
import campaign_coverage

CHURN = Outcome("churn", False, "lower")


def load(folder, table, /, **keys):
    table.to_csv(folder / "t.csv", index=False)
    keys = {"table": "t.csv", "resamples": 0, "models": "random_forest", "targets": {"t": {"label": "y"}}} | keys
    (folder / "p.yaml").write_text(yaml.safe_dump(keys))
    return pipeline.load(folder / "p.yaml")[0]


def split(folder, table, **keys):
    return read_and_split(load(folder, table, **keys))[1]


def is_anybody_in_two_parts(rows, person):
    return pd.Series(rows.part)[rows.part >= 0].groupby(person[rows.part >= 0]).nunique().max() > 1


def draw_people(count, rate=0.3):
    random = np.random.default_rng(0)
    columns = {"age": random.integers(18, 80, count), "spend": random.integers(900, size=count)}
    columns |= {"tenure": random.integers(70, size=count), "y": 1 * (random.random(count) < rate)}
    return pd.DataFrame(columns | {"who": [f"p{i}" for i in random.permutation(count)]})


def draw_snapshots(count=300, months=12):
    """Returns each person in each month, with one label and with a balance that moves."""
    random = np.random.default_rng(1)
    table = draw_people(count).merge(pd.DataFrame({"month": [f"2024-{i + 1:02}-01" for i in range(months)]}), "cross")
    table = table.assign(balance=random.normal(size=len(table)).round(3), store=random.integers(60, size=len(table)))
    return table.sample(frac=1, random_state=0).reset_index(drop=True)


def oversample(table):
    extra = table[table.y == 1].sample(600, replace=True, random_state=0)
    return pd.concat([table, extra]).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.mark.parametrize("change", ["nothing", "row numbers", "new ids", "another label", "noise in a column"])
def test_copies_stay_in_one_part_whatever_else_differs(change, tmp_path):
    copied = oversample(draw_people(800, 0.1))
    table = copied.drop(columns="who")
    keys = {}
    if change == "row numbers":
        table.insert(0, "n", table.index + 1)
    if change == "new ids":
        table["ref"] = [f"r{i}" for i in table.index]
        keys = {"id": "ref"}
    if change == "another label":
        table["z"] = table.index % 2
        keys = {"targets": {"t": {"label": "y"}, "u": {"label": "z"}}}
    if change == "noise in a column":
        table["tenure"] += np.random.default_rng(0).normal(size=len(table))
    rows = split(tmp_path, table, **keys)
    assert not is_anybody_in_two_parts(rows, copied.who.to_numpy())
    if change == "new ids":
        assert (rows.part >= 0).all() and "use `downsample`" in rows.notices[0]
    elif change != "noise in a column":  # exact copies count once, so the rate is the real one
        assert (rows.part >= 0).sum() == 800


@pytest.mark.parametrize(
    ("name", "keys", "has_monthly_labels"),
    [
        ("CustomerID", {"exclude": "CustomerID"}, True),
        ("x17", {}, True),
        ("x17", {"exclude": "month"}, False),
        ("x17", {"exclude": "x17"}, False),
    ],
)
def test_snapshots_are_grouped_with_no_id(name, keys, has_monthly_labels, tmp_path):
    table = draw_snapshots().rename(columns={"who": name})
    if has_monthly_labels:
        table["y"] = 1 * (np.random.default_rng(2).random(len(table)) < 0.3)
    rows = split(tmp_path, table, **keys)
    assert not is_anybody_in_two_parts(rows, table[name].to_numpy())
    assert len(np.unique(rows.clusters)) > 280 and "as one person" in rows.notices[0]


def test_snapshots_are_grouped_where_only_coarse_columns_are_left_to_show_them(tmp_path):
    table = draw_snapshots(400, 4)
    table = table.assign(age=table.age // 6, spend=table.spend // 100, tenure=table.tenure // 10)
    assert not is_anybody_in_two_parts(split(tmp_path, table, exclude="who"), table.who.to_numpy())


@pytest.mark.parametrize("has_months", [True, False])
@pytest.mark.parametrize("known", ["one repeated id", "some e-mail addresses"])
def test_people_whom_no_named_column_covers_are_found_too(known, has_months, tmp_path):
    snapshots = draw_snapshots(months=6)
    table = snapshots.drop(columns="who" if has_months else ["who", "month"])
    keys = {}
    if known == "one repeated id":
        table["ref"] = [f"r{max(i, 1)}" for i in table.index]
        keys = {"id": "ref"}
    else:
        table["email"] = (snapshots.who + "@example.com").where(snapshots.who < "p2")
    assert not is_anybody_in_two_parts(split(tmp_path, table, **keys), snapshots.who.to_numpy())


def draw_drifting_rows(drift, flipped=0.0):
    """Returns each row's person, and rows in no order whose numbers all drift."""
    random = np.random.default_rng(0)
    person = random.integers(400, size=2400)
    table = pd.DataFrame(random.normal(size=(400, 6))[person] + random.normal(0, drift, (2400, 6))).add_prefix("x")
    return person, table.assign(y=1 * ((random.random(400) < 0.3)[person] ^ (random.random(2400) < flipped)))


@pytest.mark.parametrize(
    ("name", "exclude"),
    [("household_id", ["*_id"]), ("dim_customer_key", ["dim_*"]), ("household", []), ("cif", ["cif"]), ("cif", [])],
)
def test_a_repeating_id_groups_the_rows_though_it_is_excluded_or_its_label_varies(name, exclude, tmp_path):
    person, table = draw_drifting_rows(0.3, flipped=0.12)
    table[name] = person + 5000
    rows = split(tmp_path, table, exclude=exclude)
    assert not is_anybody_in_two_parts(rows, person)
    assert ("move it from `exclude` to `keep`" if exclude else "list it under `keep`") in rows.notices[0]
    assert len(np.unique(split(tmp_path, table, keep=name).clusters)) == len(table)


@pytest.mark.parametrize("flipped", [0, 0.12])
def test_snapshots_with_no_id_in_which_every_column_drifts_are_grouped(flipped, tmp_path):
    person, table = draw_drifting_rows(0.03, flipped)
    rows = split(tmp_path, table)
    assert not is_anybody_in_two_parts(rows, person) and len(np.unique(rows.clusters)) > 380


def test_copies_with_noise_in_every_column_are_grouped(tmp_path):
    random = np.random.default_rng(0)
    people = draw_people(800, 0.1)
    copied = oversample(people)
    table = copied.drop(columns="who")
    table[["age", "spend", "tenure"]] += random.normal(0, 0.05, (len(table), 3))
    assert not is_anybody_in_two_parts(split(tmp_path, table), copied.who.to_numpy())


def test_keeping_the_columns_that_a_notice_names_overrules_it(tmp_path):
    table = draw_snapshots(months=6).drop(columns=["who", "month"])
    named = re.findall(r"'(\w+)'", split(tmp_path, table).notices[0].partition("list")[2])
    rows = split(tmp_path, table[[*named, "balance", "y"]], keep=named)
    assert len(named) == 2 and len(np.unique(rows.clusters)) > len(table) - 5


def test_rows_that_are_equal_by_chance_make_no_column_a_person(tmp_path):
    table = draw_people(1200).assign(tenure=lambda people: people.tenure % 40).drop(columns="spend")
    assert len(np.unique(split(tmp_path, table, id="who").clusters)) == 1200
    assert len(np.unique(split(tmp_path, table.drop(columns="who")).clusters)) > 900


def test_inactive_responders_with_equal_rows_are_not_taken_for_oversampling(tmp_path):
    table = draw_people(2000, 0.2).drop(columns="who")
    table.loc[table.index[table.y == 1][:120], ["age", "spend", "tenure"]] = 0
    assert (split(tmp_path, table).part >= 0).all()


def test_a_column_that_is_kept_is_not_taken_for_a_person_by_its_name(tmp_path):
    table = draw_people(1000).drop(columns="who").assign(account=np.random.default_rng(3).integers(100, size=1000))
    assert "list it under `keep`" in split(tmp_path, table).notices[0]
    assert len(np.unique(split(tmp_path, table, keep="account").clusters)) == 1000


@pytest.mark.parametrize("columns", [["postcode", "store_id", "amount"], ["plan", "region"], ["postcode", "plan"]])
def test_postcodes_stores_and_coarse_columns_are_no_people(columns, tmp_path):
    random = np.random.default_rng(0)
    levels = {"postcode": 200, "store_id": 60, "plan": 3, "region": 4, "amount": 10_000}
    table = pd.DataFrame({name: random.integers(count, size=5000) for name, count in levels.items()})
    logits = random.normal(0, 1.5, 200)[table.postcode] + table.plan - 2
    rows = split(tmp_path, table[columns].assign(y=1 * (random.random(5000) < expit(logits))))
    assert len(np.unique(rows.clusters)) == 5000 and not rows.notices


@pytest.mark.parametrize(
    "keys",
    [
        {"id": "who", "split": {"time": "month"}},
        {"id": "who", "split": {"group": "store"}},
        {"split": {"time": "month"}},
    ],
)
def test_the_headline_does_not_rest_on_people_whose_label_training_saw(keys, tmp_path):
    table = draw_snapshots()
    campaign = load(tmp_path, table, selection={"k": 3}, **keys)
    assert not is_anybody_in_two_parts(read_and_split(campaign)[1], table.who.to_numpy())
    results = study(campaign, None, print).results
    low, high = results["auc_interval"]
    assert low < 0.5 < high and report.summary(results, CHURN).startswith("The test rows do not show")


def test_people_with_a_new_label_each_month_stay_in_a_split_by_time(tmp_path):
    table = draw_snapshots()
    table["y"] = 1 * (np.random.default_rng(2).random(len(table)) < expit(table.age / 20 - 3))
    rows = split(tmp_path, table, id="who", split={"time": "month"})
    assert (rows.part >= 0).all() and len(np.unique(rows.clusters)) == 300


def test_a_persons_own_rows_give_a_value_no_effect():
    random = np.random.default_rng(0)
    people = np.arange(600).repeat(12)
    postcodes = random.integers(200, size=600)[people] * 1.0
    labels = 1.0 * (random.random(600) < 0.3)[people]
    assert effects_of(postcodes, labels, np.arange(7200), people % 6, True, np.ones(7200))
    assert not effects_of(postcodes, labels, people, people % 6, True, np.ones(7200))


def test_a_headline_claims_no_more_than_its_interval_shows():
    top = {"rate": 0.033, "rate_interval": [0.018, 0.06], "lift": 2.6, "lift_interval": [1.4, 4.1], "reached": 0.26}
    results = {"lift": [top | {"predicted": 0.0145}], "model": "random_forest", "k": 1, "relevance": [0, 0]}
    results |= {"test": {"auc": 0.57}, "parts": {"test": {"rows": 3000, "mean": 0.013}}}
    results |= {"all_columns": {"auc": 0.592, "difference": [-0.022, -0.05, 0.006]}}
    unshown = report.summary(results | {"auc_interval": [0.47, 0.67]}, CHURN)
    assert "times the average" not in unshown and "3.3% (95%: 1.8% to 6.0%)" in unshown
    assert "-0.022 (-0.050 to +0.006), so it may cost up to 0.050" in unshown
    tied = {"all_columns": {"auc": 0.57, "difference": [-0.0001, -0.0002, 0]}, "auc_interval": [0.5, 0.6]}
    assert "by +0.000 (+0.000 to +0.000)" in report.summary(results | tied, CHURN)
    assert "gives them only 1.5%" in report.summary(results | {"auc_interval": [0.51, 0.63]}, CHURN)

    slight = {"all_columns": {"auc": 0.57, "difference": [-0.0002, -0.0003, -0.0001]}, "auc_interval": [0.5, 0.6]}
    assert "by -0.0002 (-0.0003 to -0.0001)" in report.summary(results | slight, CHURN)
    verdicts = {
        "does better": [0.002, 0.001, 0.003],
        "does no worse": [0.0001, -0.0004, 0.0006],
        "does worse, but negligibly": [-0.0002, -0.0003, -0.0001],
        "does worse": [-0.0004, -0.0007, -0.0001],
    }
    for verdict, difference in verdicts.items():
        compared = {"all_columns": {"auc": 0.57, "difference": difference}, "auc_interval": [0.5, 0.6]}
        assert report.summary(results | compared, CHURN).endswith(f"so it {verdict}.")


@pytest.mark.parametrize("design", ["1 row", "12 rows, one label"])
@pytest.mark.slow
def test_intervals_cover_the_truth_between_92_and_98_times_in_100(design):
    coverage = campaign_coverage.measure_coverage(campaign_coverage.DESIGNS[design], 400)
    assert {name: share for name, share in coverage.items() if not 0.92 <= share <= 0.98} == {}


def test_a_result_that_is_too_good_names_its_cause(tmp_path):
    table = draw_people(600).assign(refund=lambda people: people.y * people.spend)
    notices = study(load(tmp_path, table, id="who", keep="refund", selection={"k": 2}), None, print).results["notices"]
    assert any("The likeliest cause is 'refund'" in notice for notice in notices)


def test_ablate_resamples_the_copies_of_a_row_with_no_user_together(tmp_path):
    table = pd.concat([draw_people(200)] * 3)
    table.to_csv(tmp_path / "t.csv", index=False)
    description = {"impressions": "t.csv", "features": {"age": "number", "who": "id"}, "tasks": {"y": {"label": "y"}}}
    (tmp_path / "d.yaml").write_text(yaml.safe_dump(description))
    keys = cluster_keys(datasets.load(str(tmp_path / "d.yaml")), slice(None))
    assert np.unique(keys, return_counts=True)[1].tolist() == [3] * 200


def test_the_group_that_marks_responders_is_the_one_whose_interval_is_highest():
    codes = np.repeat([0.0, 1, 2, 3], [300, 27, 20, 2])
    labels = 1.0 * np.concatenate([np.arange(rows) < ones for rows, ones in ((300, 60), (27, 6), (20, 13), (2, 2))])
    texts = dict(enumerate("abcd"))
    assert describe_column(codes, labels, texts)["who"] == "x is c (65.0%)"
