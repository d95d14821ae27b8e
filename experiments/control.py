"""Labels that depend only on the candidate and the context. A gain from any earlier events would be a leak.

python run.py ablate --config=experiments/control.py --workdir=runs/control_simulator

There are no next-item scores: other users' events tell which stores are good, so those could gain honestly.
"""

import bases
from ml_collections import ConfigDict

_BLIND = "no history"


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "Control", ())
    # `crosses` has nothing to do with the history. But a run finds it at a random moment, which widens the intervals.
    for effect in ("lasting_taste", "recency", "reordering", "habit", "temperament", "crosses"):
        experiment.base.simulator[effect] = False
    if data == "simulator":
        experiment.base.simulator.users, experiment.base.train.epochs = 40_000, 1
        experiment.base.data.history_length = experiment.base.model.window = 16  # a leak would be in the latest events
    experiment.variants = {
        _BLIND: {"model.encoder": "none", "model.aggregates": False, "model.item_counts": False},
        "joint, with counts": {"model.encoder": "joint"},
        "streaming, with counts": {"model.encoder": "streaming"},
    }
    experiment.primary = [(name, _BLIND, "click") for name in experiment.variants if name != _BLIND]
    return experiment
