"""Why mixed experts add nothing on KuaiRand: smaller and larger ones over the aggregates, on validation rows.

python run.py ablate --config=experiments/capacity.py --data_dir=FOLDER --workdir=runs/capacity_kuairand

If a small MLP does as well as they do, the experts are not what limits the model. Stumps cannot cross their
inputs, so their distance from deeper trees is what crosses are worth.
"""

import bases
from ml_collections import ConfigDict


def get_config(data: str = "kuairand") -> ConfigDict:
    experiment, (click, _) = bases.on(data, "Capacity", ("kuairand",)), bases.tasks(data)
    experiment.base.model.update(encoder="none", aggregates=True, dropout=0.15)  # as tuned for the headline
    experiment.variants = {
        "the mix": {},
        "one small MLP": {"model.mixture": "shared_bottom", "model.experts": "mlp", "model.mlp.hidden": 16},
        "wider CIN": {"model.cin.maps": "32,32"},
        "deeper DCN": {"model.dcn.layers": 4, "model.dcn.rank": 64},
        "no dropout": {"model.dropout": 0},  # its noise is multiplied in a product of fields
        "trees": {"lightgbm": {"num_leaves": 15}},
        "stumps": {"lightgbm": {"num_leaves": 2, "learning_rate": 0.1}},
    }
    experiment.split, experiment.against, experiment.details = "valid", {"stumps": "trees"}, ["experts"]
    experiment.primary = [("one small MLP", "the mix", click)]
    return experiment
