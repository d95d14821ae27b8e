"""What is said when a run and today's data disagree on a feature that gives away the label."""

import dataclasses
import re

import numpy as np
import pytest
import yaml

from hetero_mmoe import datasets
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import resolve
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.storage.workdir import start_or_resume
from tests.logs import START, describe, shown
from tests.runs import refusal
from tests.warm_start.test_warm_start import DAY, warm

SMALL = {"train.steps": 1, "model.experts": "mlp"}


def leaky(folder, day=0, **keys):
    clicks = np.random.default_rng(day).integers(2, size=400)
    log = shown(400, click=clicks, item=np.arange(400) % 5, paid=clicks, time=START + day * DAY + np.arange(400))
    log["user"] = np.arange(400) // 4
    return describe(folder, {"shown": log}, features={"item": "id", "paid": "id"}, **keys)


@pytest.mark.slow
def test_an_earlier_run_says_that_it_reads_it_and_a_warm_start_says_what_to_write(tmp_path, capsys):
    data = leaky(tmp_path / "monday")
    store = datasets.load(str(data))
    unguarded = dataclasses.replace(store, description=dataclasses.replace(store.description, left_out=()))
    start_or_resume(tmp_path / "run", resolve(SMALL), store, lambda config: fit(unguarded, config))
    main(["train", f"--data={data}", f"--workdir={tmp_path}/run", *(f"--config.{k}={x}" for k, x in SMALL.items())])
    said = capsys.readouterr().out
    assert "this run still reads it" in said and "Left out" not in said

    arguments = ["train", f"--data={leaky(tmp_path / 'tuesday', 1)}", f"--workdir={tmp_path}/next"]
    advice = re.search("write `(.*)` in", refusal([*arguments, f"--init_from={tmp_path}/run"], capsys))[1]
    assert warm(leaky(tmp_path / "tuesday", 1, **yaml.safe_load(advice)), tmp_path / "run", tmp_path / "next")["test"]


def test_keeping_it_needs_a_new_workdir(tmp_path, capsys):
    store = datasets.load(str(leaky(tmp_path)))
    start_or_resume(tmp_path / "run", resolve({}), store, lambda config: fit(store, config))
    said = refusal(["train", f"--data={leaky(tmp_path, keep=['paid'])}", f"--workdir={tmp_path}/run"], capsys)
    assert '`keep` was not set and is now ["paid"]' in said and "new workdir" in said
