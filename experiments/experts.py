"""Kinds of expert and their mix, sized so that their dense parameters are within a few percent of each other.

python run.py ablate --config=experiments/experts.py:census --data_dir=FOLDER --workdir=runs/experts_census

After the colon comes movielens_1m, census, simulator or quick.
"""

from typing import NamedTuple

import bases
from ml_collections import ConfigDict


class _Sizes(NamedTuple):
    """What gives each variant the parameters of the default mix."""

    hidden: int
    rank: int
    maps: int
    hidden_with_own_tables: int  # such an expert reads a third of the columns


_SIZES = {"movielens_1m": _Sizes(93, 15, 51, 309), "census": _Sizes(108, 14, 28, 414)}
_SIMULATED = _Sizes(102, 13, 50, 380)


def get_config(data: str = "simulator") -> ConfigDict:
    experiment, sizes = bases.on(data, "Experts", tuple(_SIZES)), _SIZES.get(data, _SIMULATED)
    own_tables = {"model.tables": "expert", "model.mlp.hidden": sizes.hidden_with_own_tables, "model.dcn.rank": 96}
    experiment.variants = {
        "MMoE": {"model.experts": "mlp,mlp,mlp", "model.mlp.hidden": sizes.hidden},
        "DCN only": {"model.experts": "dcn,dcn,dcn", "model.dcn.rank": sizes.rank},
        "CIN only": {"model.experts": "cin,cin,cin", "model.cin.maps": (sizes.maps, sizes.maps)},
        "the mix": {},
        "the mix, own tables": own_tables,
    }
    experiment.base.model.own_losses = False  # design.py compares the mix with three MLPs under their own losses
    experiment.details, experiment.primary = ["experts"], [("the mix", "MMoE", bases.LOGS[data].tasks[0])]
    if data == "movielens_1m":  # the paper's plain network, xDeepFM and DCN-V2
        figures = {"MMoE": (0.8929, 0.3201), "CIN only": (0.8923, 0.3251), "DCN only": (0.8950, 0.3170)}
        experiment.published = {name: {"liked": {"auc": a, "logloss": b}} for name, (a, b) in figures.items()}
        experiment.published_by = "DCN-V2 paper"
    elif data == "census":
        experiment.base.model.width, experiment.base.train.task_weights["degree"] = 16, 0
        bottom = {"model.mixture": "shared_bottom", "model.experts": "mlp", "model.mlp.hidden": 3 * sizes.hidden}
        experiment.variants["shared-bottom"] = bottom
        figures = {"MMoE": (0.9359, 0.9927), "shared-bottom": (0.9295, 0.9921)}
        experiment.published = {x: {"income": {"auc": a}, "never_married": {"auc": b}} for x, (a, b) in figures.items()}
        experiment.published_by = "MMoE paper"
    else:
        if data == "simulator":
            experiment.base.model.encoder = "joint"  # which the sizes are for
        experiment.base.model.update(aggregates=False, fm=False)  # both cross fields, which is the experts' work here
    return experiment
