"""The examples of campaign.md, uplift.md and selection.md."""

import json
import re

import pytest

from hetero_mmoe.campaign import pipeline
from tests.docs.pages import PAGES, blocks, commands, executed, run_small, write_files_of
from tests.logs import read_csv


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr("hetero_mmoe.campaign.simulated._ROWS", 1500)
    monkeypatch.setattr("hetero_mmoe.campaign.simulated._NEW_ROWS", 300)
    monkeypatch.setattr("hetero_mmoe.campaign.simulated._NOISE_COLUMNS", 2)


@pytest.mark.slow
def test_a_campaign_is_fitted_scored_and_judged(here, capsys):
    write_files_of("campaign")
    fit, score, judge, _ = commands("campaign")
    run_small(fit)
    run_small(score)
    listed = read_csv(here / "lists/churn.csv")
    assert {"customer_id", "rank", "decile", "p_churn", "reason_1"} <= set(listed)
    for name in re.findall(r"^TARGET/(\S+)", PAGES["campaign"].read_text(), re.M):
        assert (here / "runs/churn/churn" / name).exists()

    rows = [f"{person},{int(rank < 40)}\n" for rank, person in enumerate(listed["customer_id"])]
    (here / "outcomes.csv").write_text("customer_id,outcome_churned\n" + "".join(rows))
    capsys.readouterr()
    run_small(judge)
    assert "decile" in capsys.readouterr().out.lower()


@pytest.mark.slow
def test_a_campaign_from_events(here):
    write_files_of("campaign")
    run_small(commands("campaign")[-1])
    for target in ("churn", "up_sell"):
        assert f"p_{target}" in read_csv(here / f"runs/orders/{target}/scores.csv")


def test_the_pipelines(here):
    write_files_of("campaign")
    keys_of_the_list, two_targets = blocks("campaign", "yaml")
    (here / "list.yaml").write_text((here / "churn.yaml").read_text() + keys_of_the_list)
    assert [campaign.name for campaign in pipeline.load(here / "list.yaml")] == ["churn"]

    (here / "shared.yaml").write_text("seed: 1")
    (here / "two.yaml").write_text(two_targets)
    assert [campaign.name for campaign in pipeline.load(here / "two.yaml")] == ["churn", "up_sell"]


@pytest.mark.slow
def test_uplift(here):
    write_files_of("uplift")
    run_small(commands("uplift")[0])
    assert "uplift_ordering" in read_csv(here / "runs/coupon/ordering/scores.csv")


@pytest.mark.slow
def test_selection_by_the_command(here):
    for arguments in commands("selection")[:2]:
        run_small(arguments)
    picks = json.loads((here / "picks.json").read_text())
    assert len(picks["selected"]) == 5
    assert "customer_id" in [column["feature"] for column in picks["skipped"]]


def test_selection_from_python():
    names = executed(blocks("selection", "python")[0])
    assert len(names["selection"].features) == 5
    assert names["narrow"].shape == (1000, 5)
