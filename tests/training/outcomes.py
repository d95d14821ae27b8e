"""Ways to spread or interrupt a run, and to compare what runs leave."""

import json
import socket

import numpy as np

from hetero_mmoe.storage.saved_model import read_arrays
from tests.runs import start

# Sends the process a signal at one exact point of a run.
MID_EPOCH = """
import os
from hetero_mmoe.training.run import Run
account = Run.log_steps
def account_then_stop(self, *arguments):
    account(self, *arguments)
    if self.progress.step == {step}:
        os.kill(os.getpid(), {signal})
Run.log_steps = account_then_stop
"""


def two_processes(arguments, preludes=("", "")):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2"]
    return [start([*arguments, *cluster, f"--process_id={i}"], devices=1, prelude=preludes[i]) for i in range(2)]


def outcomes(processes):
    try:
        return [(process.communicate(timeout=300)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def final_state(workdir):
    return read_arrays(workdir / "checkpoints" / "40")


def results(workdir):
    return json.loads((workdir / "metrics.json").read_text())


def assert_close(state, other):
    """Stamps only say when a row was last read, and padding, which differs with the devices, reads rows too."""
    for name, array in state.items():
        if not name.endswith("/stamps"):
            np.testing.assert_allclose(array, other[name], atol=2e-4, err_msg=name)
