"""Ways to interrupt a run, and to compare what runs leave."""

import json

import numpy as np

from hetero_mmoe.training.checkpoint import _read

# Sends the process a signal at one exact point of a run.
MID_EPOCH = """
import os
from hetero_mmoe.training.loop import _Run
account = _Run._account
def account_then_stop(self, *arguments):
    account(self, *arguments)
    if self.progress.step == {step}:
        os.kill(os.getpid(), {signal})
_Run._account = account_then_stop
"""


def final_state(workdir):
    return _read(workdir / "checkpoints" / "40")


def results(workdir):
    return json.loads((workdir / "metrics.json").read_text())


def assert_close(state, other):
    """Stamps only say when a row was last read, and padding, which differs with the devices, reads rows too."""
    for name, array in state.items():
        if not name.endswith("/stamps"):
            np.testing.assert_allclose(array, other[name], atol=2e-4, err_msg=name)
