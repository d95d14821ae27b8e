"""The CPU seconds of one epoch of RecTools' SASRec on Amazon Beauty, and of a whole run of ours.

    python -m venv /tmp/rectools && /tmp/rectools/bin/pip install 'rectools[torch]==0.19.*'
    /tmp/rectools/bin/python experiments/rectools_epoch.py --python=.venv/bin/python --data_dir=FOLDER

RecTools needs NumPy 1, and so an environment of its own. Its settings are those of its published result on this set.
Its time is that of `fit` alone. Ours is the whole command with an empty cache: preparing, compiling and judging too.
"""

import argparse
import gzip
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel

RUN = Path(__file__).parents[1] / "run.py"
PUBLISHED = {"n_factors": 256, "session_max_len": 50, "n_blocks": 1, "n_heads": 1, "dropout_rate": 0.2}


def theirs(data_dir: Path) -> float:
    path = min(data_dir.glob("Beauty.txt*"))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        rows = [(user, item, 1.0, i) for user, *own in map(str.split, lines) for i, item in enumerate(own[:-2])]
    dataset = Dataset.construct(pd.DataFrame(rows, columns=Columns.Interactions))
    model = SASRecModel(**PUBLISHED, loss="sampled_softmax", n_negatives=256, epochs=1)
    started = time.process_time()
    model.fit(dataset)
    return time.process_time() - started


def ours(python: str, data_dir: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--data_dir={data_dir}", f"--workdir={scratch}/work", "--config.data.exclude=attributes"]
        environment = os.environ | {"HETERO_MMOE_CACHE": f"{scratch}/cache"}
        subprocess.run([python, RUN, "train", "--data=amazon_beauty", *flags], env=environment, check=True)
    return os.times().children_user + os.times().children_system


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", required=True, help="that of this project's environment")
    parser.add_argument("--data_dir", type=Path, required=True, help="the folder of S3-Rec's files")
    given = parser.parse_args()
    seconds = {"ours": ours(given.python, given.data_dir), "rectools_epoch": theirs(given.data_dir)}
    print(json.dumps(seconds | {"ratio": seconds["ours"] / seconds["rectools_epoch"]}, indent=2))
