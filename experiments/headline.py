"""From the system that Uber replaced to the full model, a part at a time, with LightGBM beside them.

python run.py ablate --config=experiments/headline.py:simulator --workdir=runs/headline_simulator
python run.py ablate --config=experiments/headline.py:kuairand --data_dir=FOLDER --workdir=runs/headline_kuairand
"""

import bases
from ml_collections import ConfigDict

OLD, FULL = "aggregates + MMoE", "both"
_MLPS = {"model.experts": ("mlp", "mlp", "mlp")}
VARIANTS = {
    OLD: {"model.aggregates": True, "model.encoder": "none", **_MLPS},
    "+ sequence": {"model.aggregates": True, **_MLPS},
    "+ heterogeneous experts": {"model.aggregates": True, "model.encoder": "none"},
    FULL: {"model.aggregates": True},
    "both, streaming": {"model.aggregates": True, "model.encoder": "streaming"},
    "both, without aggregates": {"model.aggregates": False},
    "LightGBM": {"lightgbm": {}},
}


def get_config(data: str = "simulator") -> ConfigDict:
    experiment, (click, order) = bases.on(data, "Headline"), bases.tasks(data)
    experiment.variants = VARIANTS
    experiment.primary = [(FULL, OLD, click), (FULL, OLD, order)]
    experiment.published_by = "Uber"
    gains = {click: {"auc_gain": 0.0093, "logloss_gain": 0.007}, order: {"auc_gain": 0.0066, "logloss_gain": 0.02}}
    experiment.published = {FULL: gains}
    return bases.tuned(experiment, f"headline_{data}")
