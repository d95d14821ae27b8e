"""The shortcuts for plenty of rows, on tables that count as large only here."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from hetero_mmoe.campaign import fitting, ladder
from hetero_mmoe.campaign.features import Examples, fitted_feature
from hetero_mmoe.campaign.trees import CampaignTrees
from hetero_mmoe.cli.main import main
from tests.campaign.pipelines import people, results, write

KINDS = ["logistic_regression", "random_forest", "gradient_boosting"]


@pytest.fixture(autouse=True)
def few_rows_are_plenty(monkeypatch):
    monkeypatch.setattr("hetero_mmoe.campaign.features._PLENTY_OF_ROWS", 1000)


def draw(slopes):
    random = np.random.default_rng(0)
    values = random.normal(size=(len(slopes), 4000))
    labels = 1.0 * (random.random(4000) < expit(np.array(slopes) @ values))
    features = [fitted_feature(str(i), "numbers", column) for i, column in enumerate(values)]
    training, validation = np.split(values, 2, axis=1)
    rows = np.arange(2000)
    return Examples(features, training, labels[:2000], {}, validation, labels[2000:], rows, rows, *np.ones((2, 2000)))


@pytest.mark.parametrize(("slopes", "boosted"), [([1, 1, 1, 1, 1], [4, 5]), ([2, 0, 0, 0, 0], [1, 2, 3, 4, 5])])
def test_boosting_goes_down_the_ladder_only_while_it_keeps_up(slopes, boosted):
    fits = ladder.fit_contenders(KINDS, [1, 2, 3, 4, 5], draw(slopes), leaves=4, seed=0, tolerance=0.005)
    assert sorted(k for kind, k in fits if kind == "gradient_boosting") == boosted
    assert sorted(k for kind, k in fits if kind == "logistic_regression") == [1, 2, 3, 4, 5]


def test_trees_on_all_columns_find_what_the_picks_lack_and_leave_later_fits_alone():
    examples = draw([1, 1, 1, 0])
    binned = CampaignTrees(examples, seed=0)
    plain = fitting.fit_trees("gradient_boosting", binned, leaves=4)
    continued = fitting.boost_on_all_columns(binned, [1], None, leaves=4)
    aucs = [roc_auc_score(examples.validation_labels, x(examples.validation)) for x in (continued, plain.logits)]
    assert aucs[0] == pytest.approx(aucs[1], abs=0.005)
    assert fitting.fit_trees("gradient_boosting", binned, leaves=4).trees == plain.trees


def test_a_campaign_reports_curves_with_gaps(tmp_path):
    table = people(3000, 0)
    keys = {"models": KINDS, "targets": {"sale": {"label": "bought"}}, "selection": {"k": 3}}
    table["bought"] = 1 * (table.noise * table.home.sub(150) / 100 + table.b.fillna(0) > 0)
    main(write(tmp_path, table, **keys))
    found = results(tmp_path, "sale")
    assert found["k"] == 3 and found["validation_auc"]["models"]["gradient_boosting"][0] is None
    assert found["all_columns"]["auc"] == pytest.approx(found["test"]["auc"], abs=0.02)
    assert "Trees were not fitted to fewer picks" in (tmp_path / "w/report.html").read_text()
