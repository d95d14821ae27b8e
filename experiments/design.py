"""Whether each part of Uber's design does its work, against the simpler part that it replaces. Nothing is tuned.

python run.py ablate --config=experiments/design.py:statics --data_dir=FOLDER --workdir=runs/design_statics

After the colon comes complete_journey, kuairand, statics, movielens_1m, frappe, census, simulator or quick.
`ten_seeds` runs the published model on the groceries, to show whether any seed fails to learn.
"""

import bases
from ml_collections import ConfigDict

_OLD = "counts + MMoE"
_ONE_PASS = "one pass, no counts"
_MLPS = "three MLPs"
_MIX = "the mix"
_WITH_HISTORY = ("complete_journey", "kuairand", "statics", "simulator", "quick")
_HIDDEN = {"statics": 93, "movielens_1m": 93, "frappe": 99, "census": 108}  # for the dense parameters of the mix


def get_config(data: str = "simulator") -> ConfigDict:
    log = "complete_journey" if data == "ten_seeds" else data
    experiment = bases.on(log, "Uber's design", ("complete_journey", "kuairand", *_HIDDEN))
    experiment.primary_seeds = 0
    if data == "ten_seeds":
        experiment.seeds = 10
        experiment.variants = {"as published, 256 events": _publish(256, epochs=1)}
        return experiment

    variants = {}
    against = {}
    if data in _WITH_HISTORY:  # both have their own losses, which makes the older system stronger than it was
        variants[_OLD] = {"model.encoder": "none", "model.experts": "mlp,mlp,mlp"}
        variants[_ONE_PASS] = {"model.aggregates": False}
        against[_ONE_PASS] = _OLD
    if data == "complete_journey":
        variants["as published, 128 events"] = _publish(128, epochs=2)
        variants["as published, 1,024 events"] = _publish(1024, epochs=2) | {"train.batch_size": 256}
    if data in _HIDDEN:
        variants[_MLPS] = {"model.experts": "mlp,mlp,mlp", "model.mlp.hidden": _HIDDEN[data]}
        variants[_MIX] = {}
        against[_MIX] = _MLPS
    if data == "census":
        experiment.base.model.width = 16
        experiment.base.train.task_weights["degree"] = 0
    experiment.variants = variants
    experiment.against = against
    experiment.primary = [(variant, other, bases.LOGS[log].tasks[0]) for variant, other in against.items()]
    return experiment


def _publish(events: int, epochs: int) -> dict[str, object]:
    return {"preset": "published", "data.history_length": events, "train.epochs": epochs}
