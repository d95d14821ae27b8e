"""The next-item model on an Amazon set: with ids alone, with brand and categories, without counts, and as SASRec.

python run.py ablate --config=experiments/next_item.py:beauty --data_dir=FOLDER --workdir=runs/next_item_beauty

After the colon comes beauty, sports or toys.
"""

from ml_collections import ConfigDict

from hetero_mmoe.datasets.amazon import SETS
from hetero_mmoe.studies import default_experiment


def get_config(data: str = "beauty") -> ConfigDict:
    if data not in SETS:
        raise ValueError(f"After the colon comes one of {', '.join(SETS)}, not {data!r}.")
    experiment, ids_only = default_experiment(), {"data.exclude": "attributes"}
    no_counts = ids_only | {"model.aggregates": False}
    experiment.title, experiment.data = f"The next item on Amazon {data.title()}", f"amazon_{data}"
    experiment.variants = {
        "ids only": ids_only,
        "with brand and categories": {},
        "ids only, no counts": no_counts,
        "SASRec, ids only": no_counts | {"model.attention": "mha"},
    }
    experiment.against = {"SASRec, ids only": "ids only, no counts"}
    experiment.note = (
        "Nearly half of consecutive reviews had one timestamp and are ordered by item, which helps every model."
    )
    return experiment
