"""Our default, Uber's model, every ranking preset and LightGBM, each with the same few trials of tuning.

python run.py ablate --config=experiments/leaderboard.py:frappe --data_dir=FOLDER --workdir=runs/leaderboard_frappe

After the colon comes complete_journey, kuairand, statics, frappe, movielens_1m, simulator or quick.
"""

import bases
from ml_collections import ConfigDict

from hetero_mmoe.config.presets import PRESETS

_DEFAULT = "our default"
_UBER = "Uber's model"
_TREES = "LightGBM"
_WITH_HISTORY = ("complete_journey", "kuairand", "statics")
_WITHOUT_HISTORY = ("frappe", "movielens_1m")
_USER_AND_ITEM = {"frappe": ("user", "item"), "movielens_1m": ("user", "film")}  # which FinalMLP's gates read
_DROPOUT = {"low": 0.05, "high": 0.4}


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "The leaderboard", (*_WITH_HISTORY, *_WITHOUT_HISTORY))

    # A variant keeps the keys that it sets. So each is tuned on the one dropout that it has: ours and Uber's is on the
    # field vectors, and that of the other presets is in their MLP.
    variants: dict[str, dict[str, object]] = {
        _DEFAULT: {"model.mlp.dropout": 0},
        _UBER: {"preset": "published", "model.mlp.dropout": 0},
    }
    if data in _WITH_HISTORY:
        variants[_DEFAULT]["model.next_item_score"] = "auto"  # as in a plain `train`
    for name, preset in PRESETS.items():
        suits_log = preset.ranks and not (preset.needs_history and data in _WITHOUT_HISTORY)
        if suits_log and name != "published":
            variants[name] = {"preset": name, "model.dropout": 0}
    if data in _USER_AND_ITEM:
        user, item = _USER_AND_ITEM[data]
        variants["finalmlp"] |= {"model.finalmlp.first_context": user, "model.finalmlp.second_context": item}
    variants[_TREES] = {"lightgbm": {}}
    if data == "movielens_1m":  # the strongest simple model there, with the settings of defaults.py
        variants["ALS"] = {"als": {"rank": 16, "l2": 8}}
    experiment.variants = variants

    experiment.trials = 3
    experiment.search = bases.TREES_SEARCH | {
        "train.learning_rate": bases.RANKER_SEARCH["train.learning_rate"],
        "train.table_l2": {"low": 1.0, "high": 40.0, "log": True},
        "model.dropout": _DROPOUT,
        "model.mlp.dropout": _DROPOUT,
    }
    task = bases.LOGS[data].tasks[0]
    experiment.primary = [(rival, _DEFAULT, task) for rival in (_UBER, _TREES)]
    experiment.columns = ["auc", "logloss", "parameters", "flops", "seconds"]
    return experiment
