"""Kinds of expert and their mix, sized so that their dense parameters are within a few percent of each other.

python run.py ablate --config=experiments/experts.py:census --data_dir=FOLDER --workdir=runs/experts_census

After the colon comes movielens_1m, frappe, census, statics, simulator or quick. The primary contrast needs only
`--variants="MLP only,the mix"`. Both have their own losses, and "MMoE" is the same three MLPs under one loss.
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


_SIZES = {
    "movielens_1m": _Sizes(93, 15, 51, 309),
    "frappe": _Sizes(99, 13, 51, 353),
    "census": _Sizes(108, 14, 28, 414),
    "statics": _Sizes(88, 17, 50, 273),
}
_SIMULATED = _Sizes(102, 13, 50, 380)
_ONE_LOSS = {"model.own_losses": False}


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "Experts", tuple(_SIZES))
    sizes = _SIZES.get(data, _SIMULATED)
    mlps = {"model.experts": "mlp,mlp,mlp", "model.mlp.hidden": sizes.hidden}
    own_tables = {"model.tables": "expert", "model.mlp.hidden": sizes.hidden_with_own_tables, "model.dcn.rank": 96}
    experiment.variants = {
        "MLP only": mlps,
        "DCN only": {"model.experts": "dcn,dcn,dcn", "model.dcn.rank": sizes.rank},
        "CIN only": {"model.experts": "cin,cin,cin", "model.cin.maps": (sizes.maps, sizes.maps)},
        "the mix": {},
        "the mix, own tables": own_tables,
        "MMoE": mlps | _ONE_LOSS,
        "the mix, one loss": _ONE_LOSS,
    }
    experiment.details = ["experts"]
    experiment.primary = [("the mix", "MLP only", bases.LOGS[data].tasks[0])]
    if data == "movielens_1m":  # the paper's plain network, xDeepFM and DCN-V2
        figures = {"MMoE": (0.8929, 0.3201), "CIN only": (0.8923, 0.3251), "DCN only": (0.8950, 0.3170)}
        experiment.published = {name: {"liked": {"auc": a, "logloss": b}} for name, (a, b) in figures.items()}
        experiment.published_by = "DCN-V2 paper"
    elif data == "census":
        experiment.base.model.width = 16
        experiment.base.train.task_weights["degree"] = 0
        bottom = {"model.mixture": "shared_bottom", "model.experts": "mlp", "model.mlp.hidden": 3 * sizes.hidden}
        experiment.variants["shared-bottom"] = bottom
        figures = {"MMoE": (0.9359, 0.9927), "shared-bottom": (0.9295, 0.9921)}
        experiment.published = {x: {"income": {"auc": a}, "never_married": {"auc": b}} for x, (a, b) in figures.items()}
        experiment.published_by = "MMoE paper"
    elif data not in _SIZES:
        experiment.base.model.update(aggregates=False, fm=False)  # both cross fields, which is the experts' work here
    return experiment
