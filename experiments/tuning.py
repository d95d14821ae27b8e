"""The same three settings for every variant of another experiment, with one seed, on validation rows.

python run.py ablate --config=experiments/tuning.py:headline_kuairand --data_dir=FOLDER --workdir=runs/tuning

A variant's winner is the setting with the lowest log-loss over both tasks' rows. `bases.TUNED` holds those.
The variants in `bases.FOLLOWS` are left out.
"""

import importlib

import bases
from ml_collections import ConfigDict

_TUNED_KEYS = ("train.learning_rate", "model.dropout", "lightgbm.num_leaves")


def get_config(subject: str = "headline_simulator") -> ConfigDict:
    module, _, data = subject.rpartition("_")
    experiment = importlib.import_module(module or "headline").get_config(data)
    variants = {}
    for name, changes in experiment.variants.items():
        if name in bases.FOLLOWS:
            continue
        untuned = {key: value for key, value in changes.items() if key not in _TUNED_KEYS}
        variants |= {f"{name}: {label}": untuned | more for label, more in bases.settings(experiment, name).items()}
    experiment.title, experiment.variants = f"Tuning. {experiment.title}", variants
    experiment.reference, experiment.split, experiment.seeds = "", "valid", 1
    experiment.primary, experiment.published, experiment.against, experiment.details = (), {}, {}, ()
    return experiment
