"""Tables and figures from the results under experiments/."""

import json

import pytest
from matplotlib.colors import to_hex

from hetero_mmoe.studies import formats
from hetero_mmoe.studies.figures import figures
from hetero_mmoe.studies.tables import tables
from tests.runs import ROOT

RESULTS = ROOT / "experiments/results"


def results_of(name):
    return json.loads((RESULTS / name / "results.json").read_text())


@pytest.mark.parametrize("name", sorted(path.parent.name for path in RESULTS.glob("*/tables.md")))
def test_the_committed_tables_follow_from_their_results(name):
    results = results_of(name)
    assert not any(variant["unfinished"] for variant in results["variants"])
    for table in tables(results):
        assert formats.markdown(table) in (RESULTS / name / "tables.md").read_text(encoding="utf-8")


def test_aucs_that_differ_only_in_the_fifth_decimal_can_be_read():
    results = results_of("census_income")  # those of never_married
    (auc,) = (formats.markdown(table) for table in tables(results) if table.name == "auc")
    assert "0.0000, +0.0000]" not in auc
    assert "; 0.0000 to" not in auc
    cost = dict(figures(results))["cost"]
    cost.draw_without_rendering()
    assert all(0.99 < float(label.get_text()) < 1 for label in cost.axes[1].get_yticklabels())


def test_a_legend_of_many_long_names_fits_and_tells_them_apart():
    cost = dict(figures(results_of("tuning_census_education")))["cost"]
    cost.draw_without_rendering()
    (legend,) = cost.legends
    assert legend.get_window_extent().width < cost.bbox.width
    assert len({(to_hex(line.get_color()), line.get_marker()) for line in legend.get_lines()}) == 18
