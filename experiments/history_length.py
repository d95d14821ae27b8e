"""Quality against cost, from 16 to 1,024 events. The simulated log is five times as long, with a fifth of the users.

python run.py ablate --config=experiments/history_length.py:simulator --workdir=runs/history_length_simulator
python run.py ablate --config=experiments/history_length.py:movielens --workdir=runs/history_length_movielens
"""

import bases
from ml_collections import ConfigDict


def get_config(data: str = "simulator") -> ConfigDict:
    experiment, (click, _) = bases.on(data, "History length", ("simulator", "movielens")), bases.tasks(data)
    experiment.base.model.aggregates = False  # the counts cover the whole life at any length
    if data == "simulator":
        experiment.base.simulator.update(users=600, days=280)
    experiment.note += " For streaming, the length bounds the passes of training only: it is scored on whole histories."
    lengths = (4, 16) if data == "quick" else (16, 64, 256, 1024)
    experiment.variants = {encoder: {"model.encoder": encoder} for encoder in ("joint", "streaming")}
    experiment.grid, experiment.along = {"data.history_length": lengths}, "data.history_length"
    longest = f"history_length={lengths[-1]}"
    experiment.primary = [
        (f"joint, {longest}", f"joint, history_length={lengths[0]}", click),
        (f"streaming, {longest}", f"joint, {longest}", click),
    ]
    return experiment
