"""Which dropout a plain `train` should have, on validation rows.

python run.py ablate --config=experiments/dropout.py:simulator --workdir=runs/dropout_simulator
python run.py ablate --config=experiments/dropout.py:movielens --workdir=runs/dropout_movielens
"""

import bases
from ml_collections import ConfigDict


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "Dropout", ("simulator", "movielens"))
    experiment.base.train.epochs, experiment.split = 0, "valid"
    experiment.variants = {f"dropout {rate}": {"model.dropout": rate} for rate in (0.2, 0.1, 0.0)}
    return experiment
