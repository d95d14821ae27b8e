"""What reads the history, and what that costs: a mean, DIN, full attention, latent attention and its streaming form.

python run.py ablate --config=experiments/attention.py:complete_journey --data_dir=FOLDER --workdir=runs/attention

After the colon comes complete_journey, at three lengths; movielens_1m_next, for the next item; or kuairand, simulator
or quick, at one length.
"""

import bases
from ml_collections import ConfigDict

_ENCODERS = {
    "MLA": {"model.encoder": "joint"},
    "MHA": {"model.encoder": "joint", "model.attention": "mha"},
    "streaming": {"model.encoder": "streaming"},
    "DIN": {"model.encoder": "din"},
    "mean": {"model.encoder": "mean"},
}
_LENGTHS, _WINDOWS = (16, 128, 1024), (16, 128)


def get_config(data: str = "simulator") -> ConfigDict:
    experiment = bases.on(data, "Attention", ("complete_journey", "movielens_1m_next", "kuairand"))
    task = bases.LOGS[data].tasks[0]
    experiment.base.model.aggregates = False  # or the counts would do the encoder's work
    if data == "movielens_1m_next":
        experiment.base.train.epochs = 2
        experiment.variants = {"causal MHA": {"model.attention": "mha"}, "streaming": _ENCODERS["streaming"]}
        _at_each(experiment, "model.window", _WINDOWS)
        experiment.primary = [(*(f"{x}, window={_WINDOWS[-1]}" for x in ("streaming", "causal MHA")), task, "ndcg@10")]
    elif data == "complete_journey":
        experiment.base.train.update(epochs=1, batch_size=256)
        experiment.variants = _ENCODERS
        _at_each(experiment, "data.history_length", _LENGTHS)
        experiment.primary = [(*(f"{x}, history_length={_LENGTHS[1]}" for x in ("MHA", "MLA")), task)]
    else:
        experiment.variants, experiment.primary = _ENCODERS, [("MHA", "MLA", task)]
    return experiment


def _at_each(experiment: ConfigDict, key: str, values: tuple[int, ...]) -> None:
    """Compares each variant with the first at the same value, and the first with itself at the first value."""
    experiment.grid, experiment.along = {key: values}, key
    (first, *others), points = experiment.variants, [f"{key.rpartition('.')[2]}={value}" for value in values]
    experiment.against = {f"{name}, {point}": f"{first}, {point}" for name in others for point in points}
