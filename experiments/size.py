"""The default model at three sizes, each with AdamW and with Muon. Nothing is tuned.

python run.py ablate --config=experiments/size.py:frappe --data_dir=FOLDER --workdir=runs/size_frappe

After the colon comes frappe, simulator or quick.
"""

import bases
from ml_collections import ConfigDict

# The middle one is the default's. Each has about five times the FLOPs of the one before it.
_SIZES = {
    "small": {"width": 16, "mlp.hidden": 48, "dcn.rank": 12, "cin.maps": (4, 4), "expert_width": 24, "tower": 16},
    "default": {},
    "large": {"width": 64, "mlp.hidden": 384, "dcn.rank": 96, "cin.maps": (16, 16), "expert_width": 128, "tower": 64},
}
_OPTIMIZERS = {"AdamW": "adamw", "Muon": "muon"}


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "Size", ("frappe",))
    experiment.variants = {
        f"{size}, {name}": {"model": keys, "train.optimizer": optimizer}
        for size, keys in _SIZES.items()
        for name, optimizer in _OPTIMIZERS.items()
    }
    experiment.reference = "default, AdamW"
    task = bases.LOGS[data].tasks[0]
    experiment.primary = [(variant, experiment.reference, task) for variant in ("large, AdamW", "default, Muon")]
    experiment.columns = ["auc", "logloss", "parameters", "flops", "seconds"]
    return experiment
