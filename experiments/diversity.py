"""Two ways to make experts differ: tables of their own, and a penalty on the correlation of their outputs.

python run.py ablate --config=experiments/diversity.py:kuairand --data_dir=FOLDER --workdir=runs/diversity_kuairand

After the colon comes movielens_1m, complete_journey or kuairand. It judges validation rows.
"""

import bases
import defaults
from ml_collections import ConfigDict

# An expert with its own tables reads a third of the columns. These sizes give it its parameters back.
_OWN = {
    "movielens_1m": {"model.mlp.hidden": 309, "model.dcn.rank": 96},
    "complete_journey": {"model.mlp.hidden": 375, "model.dcn.rank": 96},
    "kuairand": {"model.mlp.hidden": 398, "model.dcn.rank": 96},
}


def get_config(data: str = "movielens_1m") -> ConfigDict:
    experiment = bases.on(data, "", ()) if data == "quick" else defaults.get_config(data)
    own = {"model.tables": "expert"} | _OWN.get(data, {})
    variants = {
        "shared tables": {},
        "tables for each expert": own,
        "penalty 0.1": {"train.decorrelation": 0.1},
        "tables for each expert, penalty 1": own | {"train.decorrelation": 1},
    }
    if data in ("kuairand", "quick"):  # the others have one task
        variants["tables for each task"] = {"model.tables": "task", "model.mlp.hidden": 88}
    if data == "movielens_1m":  # each expert then has the default's 32 columns
        variants["width 96, shared"] = {"model.width": 96}
        variants["width 96, for each expert"] = own | {"model.width": 96, "model.mlp.hidden": 418}
        experiment.against = {"width 96, for each expert": "width 96, shared"}
    experiment.title, experiment.variants, experiment.seeds = f"Diverse experts on {data}", variants, 1
    experiment.base.model.next_item_score = False
    experiment.split, experiment.details = "valid", ["experts"]
    return experiment
