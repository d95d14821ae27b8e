"""An experiment over several logs, and its leaderboard."""

import csv
import itertools
import json
import shutil
import subprocess

import pytest
from matplotlib.figure import Figure

from hetero_mmoe.cli.main import main
from hetero_mmoe.studies import figures, outputs
from hetero_mmoe.studies.leaderboard import Column, compute_mean_ranks, find_common_columns, list_columns
from hetero_mmoe.studies.one_run import perform
from hetero_mmoe.studies.worker import Worker
from tests.runs import TINY, refusal
from tests.studies.test_ablate import ODD, ablate, results_of

SOURCE = """
import functools
from hetero_mmoe.datasets import made_up

def get_config():
    few = {{"num_iterations": 10, "learning_rate": 0.3, "feature_fraction": 1, "min_data_in_leaf": 5}}
    experiment = {{
        "title": "Two logs",
        "seeds": 2,
        "variants": {{
            "trees": {{"lightgbm": few}},
            "no counts": {{"lightgbm": few, "model.aggregates": False}},
            "twin": {{"lightgbm": few | {{"num_threads": 1}}}},
            "ALS": {{"als": {{"rank": 4, "l2": 1.5, "passes": 8}}}},
        }},
        "logs": {{
            {odd!r}: {{
                "data": functools.partial(made_up.users_by_items, users=40, items=40, rows=3000),
                "primary": [("ALS", "trees", "click", "gauc")],
            }},
            "Items": {{"data": functools.partial(made_up.many_ids, items=20, rows=1000), "without": ["twin"]}},
            "Repeats": {{"data": functools.partial(made_up.old_repeats, users=40, events=8, rows=800), "seeds": 3}},
        }},
    }}
    {edit}
    return experiment
"""


def write_experiment(folder, edit=""):
    file = folder / "e.py"
    file.write_text(SOURCE.format(odd=ODD, edit=edit))
    return file


def read_leaderboard(workdir):
    with (workdir / "leaderboard.csv").open() as file:
        return {row["model"]: row for row in csv.DictReader(file)}


def records(workdir):
    return {path.relative_to(workdir): path.read_bytes() for path in workdir.rglob("record.json")}


def work_quickly(patch):
    """Runs are done in this process, and the figures of single logs, which other tests see, are not drawn."""
    patch.setattr(Worker, "perform", lambda worker, run: perform(run, worker.store))
    patch.setattr(outputs, "figures", lambda _: ())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A workdir that was filled by two commands, of which the first had one log."""
    file = write_experiment(tmp_path_factory.mktemp("logs"))
    workdir = file.parent / "work"
    with pytest.MonkeyPatch.context() as patch:
        work_quickly(patch)
        main(ablate(file, workdir, "--logs=items"))
        first = records(workdir)
        assert {path.parts[1] for path in first} == {"items"}
        assert "Repeats: Incomplete: 12 of 12 runs" in (workdir / "tables.md").read_text()
        main(ablate(file, workdir))
    assert first.items() < records(workdir).items()
    return workdir


@pytest.fixture
def workdir(finished, tmp_path, monkeypatch):
    work_quickly(monkeypatch)
    return shutil.copytree(finished, tmp_path / "work")


def test_a_model_that_does_not_suit_a_log_has_a_dash_and_a_reason(finished):
    left_out = results_of(finished)["logs"]["Items"]["left_out"]
    assert list(left_out) == ["twin", "ALS", "no counts"]
    assert "`user` and `item`" in left_out["ALS"] and "same model as 'trees'" in left_out["no counts"]
    rows = read_leaderboard(finished)
    assert [name for name, row in rows.items() if row["Items/click/auc"]] == ["trees"]
    text = (finished / "tables.md").read_text()
    assert "| \N{EN DASH} |" in text and "Incomplete" not in text and "that have every model (Repeats)" in text
    assert "ALS is left out" in (finished / "logs/items/tables.md").read_text()


def test_the_best_is_marked_and_so_is_its_equal_but_not_a_far_worse_model(finished):
    marks = {name: row["Repeats/click/auc mark"] for name, row in read_leaderboard(finished).items()}
    assert marks == {"trees": "best", "no counts": "tied", "twin": "best", "ALS": ""}


def test_gauc_can_be_primary(finished):
    (found,) = (x for x in results_of(finished)["logs"][ODD]["comparisons"] if x["primary"] and x["metric"] == "gauc")
    assert 0 < found["low"] < found["difference"] < found["high"]


def test_the_columns_can_be_chosen_later_from_results_json_alone(finished, tmp_path, monkeypatch, capsys):
    work_quickly(monkeypatch)
    shutil.copy(finished / "results.json", tmp_path)
    main(["ablate", f"--workdir={tmp_path}", "--columns=Repeats/gauc,Items/click/auc,sd,flops"])
    assert [key for key in read_leaderboard(tmp_path)["trees"] if " " not in key] == [
        "model",
        "Items/click/auc",
        "Repeats/click/gauc",
    ]
    said = " ".join(capsys.readouterr().out.split())
    assert "±" in said and "No run has flops" in said and "* marks the best" in said
    before = (tmp_path / "leaderboard.tex").read_text()
    main(["ablate", f"--workdir={tmp_path}"])
    assert (tmp_path / "leaderboard.tex").read_text() == before
    assert (tmp_path / "logs/repeats/gauc.csv").exists()
    messages = {"gau": "'gauc'", "Repeat/auc": "'Repeats'", "flops": "need a metric", "rmse,flops": "show no metric"}
    for columns, message in messages.items():
        assert message in refusal(["ablate", f"--workdir={tmp_path}", f"--columns={columns}"], capsys)
    assert (tmp_path / "leaderboard.tex").read_text() == before


def test_the_column_of_seconds_has_the_median_run(finished):
    results = json.loads((finished / "results.json").read_text())
    trees = next(variant for variant in results["logs"]["Items"]["variants"] if variant["name"] == "trees")
    trees["runs"] = [trees["runs"][0] | {"seconds": seconds} for seconds in (3.0, 50.0, 7.0)]
    columns = {column.key: column for column in list_columns(results | {"columns": ["auc", "Items/seconds"]})}
    assert columns["Items/seconds"].values["trees"] == 7


def test_the_latex_has_labels_and_groups_and_keeps_a_logs_name_text(finished):
    source = (finished / "leaderboard.tex").read_text()
    assert r"\label{tab:two-logs}" in source and r"\multicolumn{2}{c}{=1+1 \textless{}b" in source
    assert "Bold marks the best" in next(line for line in source.splitlines() if line.startswith(r"\caption"))
    assert r"\label{tab:two-logs-repeats-auc}" in (finished / "logs/repeats/tables.tex").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_leaderboard_fits_a_page_of_two_columns(finished, tmp_path):
    body = (finished / "leaderboard.tex").read_text()
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,adjustbox}\begin{document}"
    (tmp_path / "paper.tex").write_text(preamble + body + r"\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("experiment['variants']['slip'] = {'lightgbm': {'num_leafs': 3}}", "suits no other log"),
        ("experiment['logs']['Items']['variants'] = {'ALS': {'als.rank': 2}}", "On the log 'Items': Variant 'ALS'"),
        ("experiment['logs']['Items']['variants'] = {'trees': {'lightgbm.num_leaves': 3}}", "another config"),
        ("experiment['logs']['Items']['folder'] = 'x'", "`folder` is not a known key"),
        ("experiment['logs']['items!'] = 'simulator'", "letters or digits of its own"),
        ("experiment['primary'] = [('ALS', 'trees', 'click')]", "belongs in a log's entry"),
        ("experiment['label'] = 'a}b'", "`label` cannot be"),
        ("experiment['columns'] = ['order/auc']", "the log or task cannot be 'order'"),
        ("experiment['columns'] = ['rmse', 'Items/gauc']", "would show no metric"),
        ("del experiment['logs']", "of an experiment with `logs`"),
    ],
)
def test_a_slip_is_refused_and_not_shown_as_a_dash(workdir, capsys, edit, message):
    assert message in refusal(ablate(write_experiment(workdir.parent, edit), workdir), capsys)


def test_mean_ranks_are_over_the_columns_with_every_model_and_weigh_logs_alike():
    columns = [
        Column("A", "click", "auc", {"x": 0.9, "y": 0.8, "z": 0.7}),
        Column("A", "click", "logloss", {"x": 0.1, "y": 0.2, "z": 0.2}),
        Column("A", None, "flops", {"x": 1, "y": 2, "z": 3}),
        Column("B", "click", "auc", {"x": 0.6, "y": 0.8, "z": 0.7}),
        Column("C", "click", "auc", {"z": 0.9, "y": 0.5}),
    ]
    assert compute_mean_ranks(find_common_columns(columns)) == {"x": 2, "y": 1.625, "z": 2.375}


def test_the_labels_of_an_axis_of_sizes_do_not_overlap():
    axes = Figure(figsize=(3.2, 3)).add_subplot(xscale="log")  # as wide as a panel
    for low, ratio in itertools.product((92e3, 160e3, 310e3), (1.2, 2.5, 3.1, 3.3, 4.5, 9, 90)):
        axes.set_xlim(low, low * ratio)
        figures._set_cost_ticks(axes)
        shown = [label for label in axes.get_xticklabels() if low <= label.get_position()[0] <= low * ratio]
        boxes = [label.get_window_extent() for label in shown]
        assert len(boxes) > 1 and all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes)), (low, ratio)


@pytest.mark.slow
def test_a_preset_is_tuned_on_each_log_and_gets_its_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(Worker, "perform", lambda worker, run: perform(run, worker.store))
    base = {key: TINY[key] for key in ("model.width", "data.history_length", "train.batch_size")}
    edit = f"""
    experiment |= {{"seeds": 1, "trials": 2, "search": {{"train.learning_rate": [0.001, 0.01]}}, "untuned": ["DIN"]}}
    experiment["base"] = {base | {"model.experts": "mlp", "train.steps": 5}}
    experiment["variants"] = {{"DIN": {{"model.encoder": "din"}}, "published": {{"preset": "published"}}}}
    experiment["logs"] = {{"Items": experiment["logs"]["Items"]["data"], "Repeats": experiment["logs"]["Repeats"]}}"""
    main(ablate(write_experiment(tmp_path, edit), tmp_path / "w"))
    rows = read_leaderboard(tmp_path / "w")
    assert not rows["DIN"]["Items/flops"]
    assert 0 < int(rows["published"]["Items/flops"]) < int(rows["published"]["Repeats/flops"])
    for log in ("items", "repeats"):
        assert len(json.loads((tmp_path / f"w/logs/{log}/runs/published/tuning.json").read_text())["settings"]) == 2
    assert b"/Type3" not in (tmp_path / "w/quality_by_flops.pdf").read_bytes()
