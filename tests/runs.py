"""A tiny config, and ways to run the command line with it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hetero_mmoe.cli.main import main
from hetero_mmoe.config import resolve
from hetero_mmoe.data import description
from hetero_mmoe.data.idle_keys import find_idle_keys
from hetero_mmoe.errors import InputError

ROOT = Path(__file__).parents[1]
TINY = {
    "data.history_length": 8,
    "model.width": 8,
    "model.latents": 2,
    "model.ffn": 8,
    "model.expert_width": 8,
    "model.mlp.hidden": 8,
    "model.dcn.rank": 2,
    "model.dcn.layers": 1,
    "model.cin.maps": 2,
    "model.tower": 4,
    "model.embedding.buckets": 4096,
    "train.batch_size": 101,
    "train.steps": 40,
    "train.eval_every": 10,
    "train.patience": 0,
    "train.checkpoint_every": 5,
    "train.log_every": 5,
    "train.learning_rate": 0.01,
}


def tiny(data=None, **changes):
    """TINY with `changes`, and without those of TINY's keys that would then be refused for having no effect.

    `data` is a description's path. Any other data is taken to be like the simulator's.
    """
    simulator = ROOT / "hetero_mmoe/datasets/descriptions/simulator.yaml"
    try:
        described = description.load(Path(data) if data and Path(data).is_file() else simulator)
        idle = find_idle_keys(resolve(TINY | changes), described)
    except InputError:  # which the test is after
        return TINY | changes
    return {key: value for key, value in (TINY | changes).items() if key not in idle or key not in TINY}


def train_arguments(data, workdir, **changes):
    flags = [f"--config.{key}={value}" for key, value in tiny(data, **changes).items()]
    return ["train", f"--data={data}", f"--workdir={workdir}", *flags]


def start(arguments, devices=2, prelude=""):
    """The command in a process of its own, after the Python code `prelude`."""
    return subprocess.Popen(
        [sys.executable, "-c", f"{prelude}\nfrom hetero_mmoe.cli.main import main; main()", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(arguments, status=0, **options):
    process = start(arguments, **options)
    output, _ = process.communicate()
    assert process.returncode == status, output
    return output


def refusal(arguments, capsys):
    """The message of a command that must end with status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    assert stopped.value.code == 2
    return capsys.readouterr().err


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
