"""The streaming encoder against the joint one, with nothing else changed.

python run.py ablate --config=experiments/streaming.py:simulator --workdir=runs/streaming_simulator
python run.py ablate --config=experiments/streaming.py:kuairand --data_dir=FOLDER --workdir=runs/streaming_kuairand
"""

import bases
from ml_collections import ConfigDict

from hetero_mmoe.config import default_config


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "Streaming against joint")
    if data == "simulator":
        experiment.base = default_config()  # as in a plain `train`
    experiment.base.model.aggregates = False  # or the counts would do the encoder's work
    experiment.variants = {"joint": {}, "streaming": {"model.encoder": "streaming"}}
    return experiment
