"""What each of Uber's two changes brings to the system that they replaced, with LightGBM beside them.

python run.py ablate --config=experiments/headline.py:kuairand --data_dir=FOLDER --workdir=runs/headline_kuairand

After the colon comes complete_journey, kuairand, simulator or quick.
"""

import bases
from ml_collections import ConfigDict

from hetero_mmoe.config.presets import PRESETS

_OLD, _FULL, _DEFAULT = "counts + MMoE", "both", "our default"
_MLPS = {"model.experts": "mlp,mlp,mlp"}
# With one loss, so that MMoE is the published one.
_NO_SEQUENCE = {"model.encoder": "none", "model.own_losses": False}
_JOINT = {"model.encoder": "joint", "model.own_losses": False}
_UBER = {"auc_gain": 0.0093, "logloss_gain": 0.007}, {"auc_gain": 0.0066, "logloss_gain": 0.02}  # clicks, orders


def get_config(data: str = "simulator") -> ConfigDict:
    experiment, tasks = bases.on(data, "Uber's two changes", ("complete_journey", "kuairand")), bases.LOGS[data].tasks
    experiment.variants = {
        _OLD: _NO_SEQUENCE | _MLPS,
        "+ sequence": _JOINT | _MLPS,
        "+ mixed experts": _NO_SEQUENCE,
        _FULL: _JOINT,
        "as published": PRESETS["published"].settings | {"model.target_product": False},
        _DEFAULT: {"model.next_item_score": "auto"},
        "LightGBM": {"lightgbm": {}},
    }
    if data == "quick":
        del experiment.variants[_DEFAULT]  # there are too few events for its next-item scores
    else:
        experiment.search, experiment.untuned = bases.RANKER_SEARCH | bases.TREES_SEARCH, [_DEFAULT]
    experiment.primary = [(_FULL, _OLD, task) for task in tasks]
    experiment.published_by, experiment.published = "Uber", {_FULL: dict(zip(tasks, _UBER, strict=False))}
    return experiment
