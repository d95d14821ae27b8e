"""Mixtures and kinds of expert, sized so that their dense parameters are within 10% of each other.

python run.py ablate --config=experiments/experts.py:simulator --workdir=runs/experts_simulator
python run.py ablate --config=experiments/experts.py:kuairand --data_dir=FOLDER --workdir=runs/experts_kuairand
"""

import bases
from ml_collections import ConfigDict


def get_config(data: str = "simulator") -> ConfigDict:
    experiment, tasks = bases.on(data, "Experts"), bases.tasks(data)
    experiment.base.model.update(aggregates=False, fm=False)  # both cross fields, which is the experts' work here
    experiment.variants = {
        "shared-bottom": {"model.mixture": "shared_bottom", "model.experts": "mlp", "model.mlp.hidden": 306},
        "MMoE": {"model.experts": "mlp,mlp,mlp", "model.mlp.hidden": 102},
        "PLE": {"model.mixture": "ple", "model.experts": "mlp", "model.mlp.hidden": 80},
        "DCN only": {"model.experts": "dcn,dcn,dcn", "model.dcn.rank": 13},
        "CIN only": {"model.experts": "cin,cin,cin", "model.cin.maps": "50,50"},
        "the mix": {"model.experts": "mlp,dcn,cin"},
    }
    experiment.reference, experiment.details = "MMoE", ["experts"]
    experiment.primary = [("the mix", "MMoE", task) for task in tasks]
    return bases.tuned(experiment, f"experts_{data}")
