"""Tables and figures from the results under experiments/."""

import itertools
import json

import pytest
from matplotlib.colors import to_hex

from hetero_mmoe.migrations import as_meant
from hetero_mmoe.studies import formats
from hetero_mmoe.studies.figures import figures
from hetero_mmoe.studies.summary import NEW_ITEMS
from hetero_mmoe.studies.tables import tables, warnings
from hetero_mmoe.workdir import config_changes
from tests.runs import ROOT
from tests.studies.shipped import SHIPPED, shipped

RESULTS = ROOT / "experiments/results"
TUNED_KEYS = ("train.learning_rate", "model.dropout", "lightgbm.num_leaves")


def results_of(name):
    return json.loads((RESULTS / name / "results.json").read_text())


@pytest.mark.parametrize("name", sorted(path.parent.name for path in RESULTS.glob("*/tables.md")))
def test_the_committed_tables_follow_from_their_results(name):
    results = results_of(name)
    assert not any(variant["unfinished"] for variant in results["variants"])
    for table in tables(results):
        assert formats.markdown(table) in (RESULTS / name / "tables.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("location", SHIPPED)
def test_the_committed_results_are_of_the_experiment_as_it_stands(location):
    variants, results = shipped(*location.split(":")).variants, results_of(location.replace(":", "_"))
    assert [own["name"] for own in results["variants"]] == list(variants)
    for own in results["variants"]:
        variant, saved = variants[own["name"]], own | {"format_version": 2 if "fm" in own["config"]["model"] else 1}
        renamed = {"model.aggregates": None}  # its default and its meaning differ between the versions
        assert own["changes"] | renamed == variant.changes | renamed
        assert config_changes(saved, as_meant(variant.config, saved), variant.reads) == []
        assert [run["seed"] for run in own["runs"]] == list(variant.seeds)


@pytest.mark.parametrize("subject", [name.removeprefix("tuning:") for name in SHIPPED if name.startswith("tuning:")])
def test_a_tuned_variant_has_the_setting_with_the_lowest_validation_loss(subject):
    def loss(tried):
        (run,) = tried["runs"]
        return sum(task["rows"] * task["logloss"] for name, task in run["tasks"].items() if NEW_ITEMS not in name)

    results, variants = results_of(f"tuning_{subject}"), shipped(*subject.rsplit("_", 1)).variants
    assert results["split"] == "valid"
    for name, settings in itertools.groupby(results["variants"], lambda tried: tried["name"].rpartition(": ")[0]):
        winner = min(settings, key=loss)["changes"]
        assert [variants[name].changes.get(key) for key in TUNED_KEYS] == [winner.get(key) for key in TUNED_KEYS]


def test_speeds_of_a_gpu_and_of_its_hosts_cores_are_not_compared_in_silence():
    results = results_of("headline_simulator")  # whose LightGBM runs name no device
    assert not any("hardware" in line for line in warnings(results))
    results["variants"][0]["runs"][0]["devices"] = "1 x NVIDIA H200"
    assert any("hardware" in line for line in warnings(results))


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
    assert len({(to_hex(line.get_color()), line.get_marker()) for line in legend.get_lines()}) == 21


def test_the_figures_leave_out_no_primary_contrast_and_no_variant():
    drawn = dict(figures(results_of("census_income")))
    assert drawn["differences"].axes[0].get_yticklabels()[-1].get_text() == "the mix\nagainst MMoE"
    assert drawn["cost"].axes[0].lines[-1].get_ydata()[0] == pytest.approx(0.9534, abs=1e-4)  # LightGBM's


def test_a_figure_of_one_seed_promises_no_interval():
    drawn = dict(figures(results_of("tuning_census_income")))
    assert "No intervals" in drawn["differences"].get_supxlabel()
    assert drawn["cost"].axes[0].get_ylabel() == "AUC"
