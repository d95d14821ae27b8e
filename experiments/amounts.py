"""Census income with capital gains and losses as ids. They take few values, and the label is not smooth in them.

python run.py ablate --config=experiments/amounts.py --data_dir=FOLDER --workdir=runs/amounts_income
"""

from importlib import resources

import bases
import census
import yaml
from ml_collections import ConfigDict


def get_config(group: str = "income") -> ConfigDict:
    experiment, tables = bases.on(group, "Census-Income, with amounts as ids", ("income",)), census.get_config(group)
    experiment.base = tables.base
    experiment.variants = {name: tables.variants[name] for name in ("MMoE", "the mix", "LightGBM")}
    if group != "quick":
        described = yaml.safe_load((resources.files("hetero_mmoe.datasets") / "descriptions/census.yaml").read_text())
        described["features"] |= {"capital_gains": "id", "capital_losses": "id"}
        experiment.data = described
        experiment.primary = [("the mix", other, "income") for other in ("MMoE", "LightGBM")]
    return experiment
