"""The results under experiments/, and the tables and figures that follow from them."""

import json
import re

import pytest
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex

from hetero_mmoe.storage.changes import list_config_changes
from hetero_mmoe.studies import formats
from hetero_mmoe.studies.experiment import with_settings
from hetero_mmoe.studies.figures import draw_sizes, figures
from hetero_mmoe.studies.leaderboard import make_leaderboard
from hetero_mmoe.studies.runner import inherit_defaults
from hetero_mmoe.studies.summary import list_logs
from hetero_mmoe.studies.tables import tables, warnings
from tests.runs import ROOT
from tests.studies.shipped import SHIPPED, shipped

RESULTS = ROOT / "experiments/results"


def results_of(name):
    return json.loads((RESULTS / name / "results.json").read_text())


def test_every_mean_and_interval_in_the_manual_follows_from_committed_results():
    committed = [results_of(path.parent.name) for path in RESULTS.glob("*/results.json")]
    committed = [own for results in committed for own in list_logs(results).values()]
    assert not any(variant["unfinished"] for results in committed for variant in results["variants"])
    drawn = "".join(formats.markdown(table) for results in committed for table in tables(results))
    drawn += (RESULTS / "whom_to_contact/table.md").read_text()
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("results", "contributing"))
    shown = re.findall(r"(?<=\| )0\.\d+ ± 0\.\d+|\S0\.\d+ \[\S+, \S+\]", pages)
    assert len(shown) > 30
    assert [figure for figure in shown if figure not in drawn] == []


@pytest.mark.parametrize("location", SHIPPED)
def test_the_committed_results_are_of_the_experiment_as_it_stands(location):
    experiment, results = shipped(*location.split(":")), results_of(location.replace(":", "_"))
    variants, tunings = dict(experiment.variants), {x["variant"]: x for x in results.get("tuning", ())}
    assert [own["name"] for own in results["variants"]] == list(variants)
    assert {name: x["search"] for name, x in tunings.items()} == {
        x.name: x.search for x in variants.values() if x.search
    }
    for name, tuning in tunings.items():
        assert len(tuning["trials"]) == experiment.trials
        variants[name] = with_settings(variants[name], tuning["trials"][tuning["winner"]]["settings"])
    for own in results["variants"]:
        variant, saved = variants[own["name"]], own | {"format_version": 2 if "fm" in own["config"]["model"] else 1}
        assert own["changes"].items() <= variant.changes.items()  # it may since have spelled out a default of the time
        assert list_config_changes(saved, inherit_defaults(variant.config, saved), variant.reads) == []
        assert [run["seed"] for run in own["runs"]] == list(variant.seeds)


def test_results_of_an_earlier_release_give_a_leaderboard_that_claims_no_ties():
    results = results_of("headline_complete_journey")
    for run in (run for variant in results["variants"] for run in variant["runs"]):
        run.pop("flops", None)
    results.pop("best", None)
    text = formats.markdown(make_leaderboard(results))
    assert "| Model | AUC | Log-loss | Params | Mean rank |" in text
    assert "may be chance" in text and "**" in text and "<ins>" not in text
    assert list(dict(draw_sizes(results))) == ["quality_by_parameters"]


def test_speeds_of_a_gpu_and_of_its_hosts_cores_are_not_compared_in_silence():
    results = results_of("headline_complete_journey")  # whose LightGBM runs name no device
    assert not any("hardware" in line for line in warnings(results))
    results["variants"][0]["runs"][0]["devices"] = "1 x NVIDIA H200"
    assert any("hardware" in line for line in warnings(results))


def test_aucs_that_differ_only_in_the_fifth_decimal_can_be_read():
    results = results_of("headline_complete_journey")
    for run in (run for variant in results["variants"] for run in variant["runs"]):
        run["tasks"]["repurchase"]["auc"] = 0.995 + run["tasks"]["repurchase"]["auc"] / 10**4
    for comparison in results["comparisons"]:
        comparison |= {key: comparison[key] / 100 for key in ("difference", "low", "high", "detectable")}
    (auc,) = (formats.markdown(table) for table in tables(results) if table.name == "auc")
    assert "0.0000, +0.0000]" not in auc
    assert "is 0.0000 to" not in auc
    cost = dict(figures(results))["cost"]
    cost.draw_without_rendering()
    assert all(0.99 < float(label.get_text()) < 1 for label in cost.axes[0].get_yticklabels())


def test_a_legend_of_many_long_names_fits_and_tells_them_apart():
    results = results_of("hashing_beauty")
    names = [f"a variant with a rather long name, number {number}" for number in range(21)]
    results["variants"] = [results["variants"][0] | {"name": name} for name in names]
    cost = dict(figures(results))["cost"]
    cost.draw_without_rendering()
    (legend,) = cost.legends
    assert legend.get_window_extent().width < cost.bbox.width
    assert len({(to_hex(line.get_color()), line.get_marker()) for line in legend.get_lines()}) == 21


def test_the_figures_leave_out_no_primary_contrast_and_name_every_other_reference():
    results = results_of("headline_complete_journey")
    results["reference"], results["against"] = "LightGBM", {"+ sequence": "counts + MMoE"}
    drawn = dict(figures(results))
    labels = [label.get_text() for label in drawn["differences"].axes[0].get_yticklabels()]
    assert labels == ["+ sequence\nagainst counts + MMoE", "both\nagainst counts + MMoE"]
    assert drawn["cost"].axes[0].lines[-1].get_ydata()[0] == pytest.approx(0.7930, abs=1e-4)  # LightGBM's


def test_a_figure_of_one_seed_promises_no_interval():
    results = results_of("headline_complete_journey")
    results["variants"] = [variant | {"runs": variant["runs"][:1]} for variant in results["variants"]]
    results["comparisons"] = [x | {"low": None, "high": None} for x in results["comparisons"]]
    drawn = dict(figures(results))
    assert "No intervals" in drawn["differences"].get_supxlabel()
    assert drawn["cost"].axes[0].get_ylabel() == "AUC"


def test_a_line_joins_an_encoders_lengths_and_a_longer_history_has_a_larger_marker():
    cost = dict(figures(results_of("attention_complete_journey")))["cost"]
    labels = [text.get_text() for text in cost.legends[0].get_texts()]
    assert labels == ["MLA", "MHA", "streaming", "DIN", "mean", *(f"history_length={n}" for n in (16, 128, 1024))]
    markers = [drawn for drawn in cost.axes[0].collections if isinstance(drawn, PathCollection)]
    assert [list(drawn.get_sizes()) for drawn in markers] == [[16, 49, 100]] * 5


@pytest.mark.parametrize(
    ("name", "values", "labels", "areas"),
    [
        ("size={}", [32, 2, 8], ["ranker", "size=2", "size=8", "size=32"], [16, 49, 100]),
        ("a, size={}, b=1", [(16, 8), (4,)], ["a, b=1", "size=(16, 8)", "size=(4,)"], [16, 100]),
        ("size={}, size=16", [1, 2], ["size=16", "size=1", "size=2"], [16, 100]),  # two keys that end alike
    ],
)
def test_a_line_follows_numbers_in_order_and_joins_lists_too(name, values, labels, areas):
    results = results_of("attention_complete_journey")
    results["variants"] = [
        variant | {"name": name.format(value), "changes": {"model.size": value}}
        for variant, value in zip(results["variants"], values, strict=False)
    ]
    results |= {"along": "model.size", "reference": name.format(values[0]), "against": {}, "primary": []}
    results["comparisons"] = []
    cost = dict(figures(results))["cost"]
    assert [text.get_text() for text in cost.legends[0].get_texts()] == labels
    assert list(cost.axes[0].collections[-1].get_sizes()) == areas
