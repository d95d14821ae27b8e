"""The model as Uber described it, without what we added. docs/model.md lists the additions.

python run.py train --config=experiments/published.py --workdir=runs/published
"""

from ml_collections import ConfigDict

from hetero_mmoe.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.update(aggregates=False, match_flags=False, null_slot=False, exact_values=0, fm=False)
    config.model.next_item_score = False
    return config
