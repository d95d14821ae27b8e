"""The headline variants where labels depend only on the candidate and the context. A gain from history is a leak.

python run.py ablate --config=experiments/control.py --workdir=runs/control_simulator
"""

import bases
import headline
from ml_collections import ConfigDict


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "Control", ("simulator",))
    for effect in ("lasting_taste", "recency", "reordering", "habit", "temperament"):
        experiment.base.simulator[effect] = False
    blind = {"model.encoder": "none", "model.aggregates": False}
    experiment.variants = {
        "MMoE, no history": headline.VARIANTS[headline.OLD] | blind,
        "the mix, no history": blind,
        "LightGBM, no history": {"lightgbm": {}, "data.history_length": 0, "model.aggregates": False},
        **headline.VARIANTS,
    }
    mixed = (name for name, changes in headline.VARIANTS.items() if "model.experts" not in changes)
    experiment.against = dict.fromkeys(mixed, "the mix, no history") | {"LightGBM": "LightGBM, no history"}
    experiment.primary = [
        (headline.OLD, "MMoE, no history", "click"),
        ("+ sequence", "MMoE, no history", "click"),
        (headline.FULL, "the mix, no history", "click"),
    ]
    return experiment
