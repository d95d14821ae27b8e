"""What reads the history: pooling, DIN, three kinds of attention, and MLA less one ingredient at a time.

python run.py ablate --config=experiments/attention.py:simulator --workdir=runs/attention_simulator
python run.py ablate --config=experiments/attention.py:kuairand --data_dir=FOLDER --workdir=runs/attention_kuairand
"""

import bases
from ml_collections import ConfigDict


def get_config(data: str = "simulator") -> ConfigDict:
    experiment, (click, _) = bases.on(data, "Attention"), bases.tasks(data)
    experiment.base.model.aggregates = False  # or the counts would do the encoder's work
    experiment.variants = {
        "mean": {"model.encoder": "mean"},
        "DIN": {"model.encoder": "din"},
        "MHA": {"model.attention": "mha"},
        "low-rank MHA": {"model.attention": "mha_lowrank"},
        "MLA, 2 latents": {"model.latents": 2},
        "MLA": {"model.latents": 8},
        "MLA, 32 latents": {"model.latents": 32},
        "MLA without the candidate": {"model.target_aware": False},
        "MLA without order": {"model.recency": False},
        "MLA as published": {"model.match_flags": False, "model.null_slot": False},
    }
    experiment.reference = "MLA"
    experiment.primary = [(name, "MLA", click) for name in ("DIN", "MHA", "MLA as published")]
    return bases.tuned(experiment, f"attention_{data}")
