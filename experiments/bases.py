"""What the experiments share: each log's description and tasks, and the budget of tuning."""

from typing import NamedTuple

from ml_collections import ConfigDict

from hetero_mmoe.studies import default_experiment


class Log(NamedTuple):
    data: str
    title: str
    tasks: tuple[str, ...]
    note: str = ""


LOGS = {
    "simulator": Log("simulator", "", ("click", "order")),
    "quick": Log("simulator", "", ("click", "order"), "The quick size only shows that the experiment runs."),
    "complete_journey": Log(
        "complete_journey", " on Complete Journey", ("repurchase",), "The task is to tell a purchase from a drawn one."
    ),
    "kuairand": Log(
        "datasets/kuairand_slice.yaml",
        " on the KuaiRand slice",
        ("click", "long_view"),
        "A long view after a click stands in for an order.",
    ),
    "movielens_1m": Log("movielens_1m", " on MovieLens-1M", ("liked",)),
    "movielens_1m_next": Log("movielens_1m_next", " for the next item on MovieLens-1M", ("next",)),
    "census": Log("census", " on Census-Income", ("income", "never_married")),
    "frappe": Log("frappe", " on Frappe", ("used",), "The negative rows are drawn at random."),
    "statics": Log("statics", " on Statics", ("correct",)),
    "beauty": Log("amazon_beauty", " on Amazon Beauty", ("next",)),
}
RANKER_SEARCH = {
    "train.learning_rate": {"low": 0.001, "high": 0.01, "log": True},
    "model.dropout": {"low": 0, "high": 0.4},
}
TREES_SEARCH = {
    "lightgbm.num_leaves": {"low": 7, "high": 127, "log": True},
    "lightgbm.min_data_in_leaf": {"low": 20, "high": 500, "log": True},
}


def on(data: str, title: str, choices: tuple[str, ...]) -> ConfigDict:
    """`quick` is a tiny simulated log and a few steps. It shows that an experiment runs, and nothing else."""
    if data not in (known := (*choices, "simulator", "quick")):
        raise ValueError(f"After the colon comes one of {', '.join(known)}, not {data!r}.")
    experiment, log = default_experiment(), LOGS[data]
    experiment.update(title=title + log.title, data=log.data, note=log.note, primary_seeds=5, trials=5)
    base = experiment.base
    base.model.next_item_score = False  # it is a sequence model too, and would blur what the variants compare
    if data == "quick":
        experiment.seeds, experiment.primary_seeds = 2, 0
        base.simulator.update(users=800, stores=600, days=28)
        base.data.history_length, base.train.steps, base.train.batch_size = 16, 200, 256
    return experiment
