"""The model as Uber described it, without what we added. docs/model.md lists the additions.

python run.py train --config=experiments/published.py --workdir=runs/published
"""

from ml_collections import ConfigDict

from hetero_mmoe.config import default_config

_SWITCHES = ("aggregates", "match_flags", "null_slot", "fm", "next_item_score")
CHANGES = {f"model.{switch}": False for switch in _SWITCHES} | {"model.exact_values": 0}


def get_config() -> ConfigDict:
    config = default_config()
    config.update_from_flattened_dict(CHANGES)
    return config
