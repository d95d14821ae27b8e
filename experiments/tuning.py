"""Tunes the default ranker on any log, and says whether that was worth it.

python run.py ablate --config=experiments/tuning.py --data=my.yaml --workdir=runs/tuning --trials=20
"""

import bases
from ml_collections import ConfigDict


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "Tuning", ())
    experiment.base.model.next_item_score = None  # as in a plain `train`
    experiment.variants, experiment.untuned = {"default": {}, "tuned": {}}, ["default"]
    experiment.search = bases.RANKER_SEARCH | {"train.table_l2": {"low": 0.3, "high": 30, "log": True}}
    experiment.trials = 3 if data == "quick" else 20
    return experiment
