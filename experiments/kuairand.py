"""A config for the KuaiRand slice, as an example of a config file.

python run.py train --config=experiments/kuairand.py --data=experiments/datasets/kuairand_slice.yaml \
    --data_dir=FOLDER --workdir=runs/kuairand

The log is small and noisy, so the changes to the defaults are there to hold back overfitting. They were
chosen on validation rows.
"""

from ml_collections import ConfigDict

from hetero_mmoe.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.history_length = 96
    config.model.heads = 4
    config.model.dropout = 0.3
    config.train.batch_size = 256
    config.train.epochs = 4
    config.train.learning_rate = 0.002
    config.train.schedule = "constant"
    config.train.average = 0.997
    config.train.table_learning_rate = 0.02
    config.train.table_l2 = 3.0
    return config
