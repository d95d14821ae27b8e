import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hetero_mmoe import config_file
from hetero_mmoe.studies import experiment
from hetero_mmoe.studies.logs import parse_logs
from tests.docs.pages import blocks, commands, executed, run_small, write_files_of
from tests.manual import MINE
from tests.runs import ROOT

SIMULATE = ["simulate", "--output=example"]
FEW_STEPS = "--config.train.steps=10"


def run_contract_check():
    """Runs the research guide's check in another process, since importing its file registers the class for good."""
    (command,) = [block for block in blocks("research", "sh") if "check_contract" in block]
    arguments = [sys.executable, *shlex.split(command)[1:]]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)


def test_the_research_guides_experiment_has_three_seeds_of_three_variants(here, capsys):
    write_files_of("research")
    run_small([*commands("research")[2], "--dry_run"])
    assert "9 runs, of which 0 are finished" in capsys.readouterr().out


@pytest.mark.slow
def test_the_research_guides_class_keeps_the_contract_until_it_drops_the_mask(here):
    write_files_of("research")
    checked = run_contract_check()
    assert checked.returncode == 0, checked.stderr

    file = here / "forgetting.py"
    file.write_text(file.read_text().replace("logits, history.mask", "logits, jnp.ones_like(history.mask)"))
    assert blocks("research", "text")[0] in run_contract_check().stderr


@pytest.mark.slow
def test_the_research_guide_ends_in_its_table(here):
    write_files_of("research")
    simulate, pilot, whole, choose_columns = commands("research")
    for arguments in (simulate, [*pilot, FEW_STEPS], [*whole, FEW_STEPS, "--seeds=2"], choose_columns):
        run_small(arguments)
    header = blocks("research", "latex")[0].partition(r"\midrule")[0]
    assert header in (here / "runs/forgetting/leaderboard.tex").read_text()
    assert "tab:forgetting-primary" in (here / "runs/forgetting/tables.tex").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["model", "baselines", "extending"])
def test_the_opening_example_trains(here, page):
    (here / "mine.py").write_text(MINE)
    run_small(SIMULATE)
    run_small(commands(page)[0])
    assert list(here.glob("runs/*/metrics.json"))


@pytest.mark.slow
def test_the_opening_experiment_runs(here):
    (here / "idea.py").write_text(blocks("experiments", "python")[0])
    run_small(SIMULATE)
    run_small([*commands("experiments")[0], FEW_STEPS, "--seeds=1"])
    assert "counts and DIN" in (here / "runs/history/tables.md").read_text()


@pytest.mark.slow
def test_item_counts(here):
    write_files_of("README")
    run_small(SIMULATE)
    run_small(next(arguments for arguments in commands("README") if "--data=events.yaml" in arguments))
    names = executed(blocks("model", "python")[0])
    assert "just opened" in names["top"]["item"].to_pylist()


def test_the_experiments(here):
    for name, code in zip(("idea.py", "tune.py", "paper.py"), blocks("experiments", "python"), strict=True):
        (here / name).write_text(code)
    assert len(experiment.parse(config_file.read("idea.py"), {}).variants) == 3
    assert len(experiment.parse(config_file.read("tune.py"), {}).variants["mine"].search) == 3
    _, logs = parse_logs(config_file.read("paper.py"), {}, {}, here, Path("data"), here)
    assert [str(log.data_dir) for log in logs] == ["data/complete_journey", "data/ml-1m"]
