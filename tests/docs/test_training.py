import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.docs.pages import PAGES, SMALLER, blocks, commands, executed, run_small
from tests.logs import read_csv
from tests.runs import ROOT, TINY, tiny


@pytest.mark.slow
def test_fitting_explaining_and_a_loop_of_ones_own(here, example, capsys):
    import jax

    shutil.copytree(example.parent, here / "example")
    opening, explaining, loop = blocks("python", "python")[:3]
    assert len(opening.splitlines()) <= 10
    settings = str(tiny(**{"model.experts": "mlp", "model.blocks": 0, "train.steps": 10}))
    names = executed(opening.replace('{"train.steps": 200}', settings) + explaining + loop)
    assert "p_click" in capsys.readouterr().out
    assert names["why"].effects["click"].shape == (3, 5)
    batch, targets = next(names["model"].batches("train", batch_size=256))
    compute_loss = jax.jit(names["compute_loss"])
    assert compute_loss(names["params"], batch, targets) < compute_loss(names["model"].params, batch, targets)


@pytest.mark.slow
def test_training_and_predicting_from_python(here, example, trained):
    shutil.copytree(example.parent, here / "example")
    shutil.copytree(trained, here / "runs/mine")
    names = executed(blocks("python", "python")[3].replace('{"train.steps": 200}', str(TINY)))
    assert names["metrics"]["train"]["steps"] == 40
    assert len(pd.read_parquet(here / "scores.parquet")) == len(read_csv(here / "example/impressions.csv")["clicked"])


def test_the_layers_in_a_model_of_ones_own():
    import jax

    names = executed(blocks("python", "python")[5])
    logits, _ = jax.eval_shape(names["Mine"]().init_with_output, jax.random.key(0), np.zeros((3, 5, 2), np.uint32))
    assert logits.shape == (3, 2)


@pytest.mark.slow
def test_training_evaluating_and_predicting(here, example):
    shutil.copytree(example.parent, here / "example")
    train, evaluate, predict = commands("training")
    run_small([*train, "--config.model.experts=mlp"])
    run_small(evaluate)
    run_small(predict)
    assert (here / "runs/first/report.html").exists()
    assert list(read_csv(here / "scores.csv")) == ["p_click", "p_order"]


@pytest.mark.slow
def test_serving(here, example):
    shutil.copytree(example.parent, here / "example")
    train, _, export = commands("serving")
    run_small([*train, "--config.model.experts=mlp"])
    run_small(export)
    names = executed("".join(blocks("serving", "python")))
    assert names["server"].load_state(names["saved"]).events == 1
    assert (here / "runs/first-export/export.json").exists()


@pytest.mark.skipif(not shutil.which("curl"), reason="the page calls the service with curl")
@pytest.mark.slow
def test_two_days(here):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    lines, small = [], SMALLER | {"train": tiny(**{"model.experts": "mlp", "train.steps": 10})}
    routine = PAGES["daily"].read_text().partition("## Is a warm start")[0]
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", routine, re.S | re.M):
        for line in code.splitlines() if language == "sh" else ["python - <<'END'", code, "END"]:
            settings = small.get(line.removeprefix("python run.py ").split()[0], {}) if "init_from" not in line else {}
            lines.append(" ".join([line, *(f"--config.{key}={value}" for key, value in settings.items())]))
    script = "\n".join(lines).replace("8000", str(port)).replace("curl -s", "curl -s --noproxy '*' -w '\\n'")
    (here / "run.py").symlink_to(ROOT / "run.py")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", f"trap 'kill %1' EXIT\n{script}"], env=os.environ | path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    health, added, monday, swapped, tuesday = (json.loads(x) for x in done.stdout.splitlines() if x.startswith(b"{"))
    assert health["model"] == monday["model"] != swapped["model"] == tuesday["model"]
    assert added["added"] == 1 and tuesday["history"] >= monday["history"] > 1 and len(tuesday["rows"]) == 2
