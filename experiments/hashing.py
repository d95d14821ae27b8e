"""A vocabulary against hashing into less memory, where all depends on the ids: the next item among all.

python run.py ablate --config=experiments/hashing.py:beauty --data_dir=FOLDER --workdir=runs/hashing_beauty
"""

import bases
from ml_collections import ConfigDict

_ROWS = 2**14  # of the vocabulary's table, for Beauty's 12,101 items


def get_config(data: str = "simulator") -> ConfigDict:
    experiment, task = bases.on(data, "Hashing", ("beauty",)), bases.LOGS[data].tasks[0]
    vocabulary, metric = {"model.embedding.vocabulary": True}, "auc"
    if data == "beauty":  # attributes and transitions would tell apart the items that the table confuses
        experiment.base.data.exclude, experiment.base.model.aggregates = ("attributes",), False
        experiment.base.model.next_item_score, metric = None, "ndcg@10"
    else:
        experiment.base.simulator.stores, vocabulary["model.embedding.buckets"] = _ROWS // 2, _ROWS
    experiment.variants, experiment.details = {"vocabulary": vocabulary}, ["items"]
    for share in (4, 16):
        for hashes in (1, 2, 4):
            table = {"vocabulary": False, "hashes": hashes, "buckets": _ROWS // share}
            experiment.variants[f"{hashes} hash{'es' * (hashes > 1)} at 1/{share}"] = {"model.embedding": table}
    experiment.primary = [("2 hashes at 1/4", "vocabulary", task, metric)]
    return experiment
