"""What the experiments share: for each dataset, its description, its base config and its tasks; and tuning."""

from typing import Any

import kuairand
from ml_collections import ConfigDict

from hetero_mmoe.studies import default_experiment

TASKS = {"kuairand": ("click", "long_view"), "movielens": ("liked", "loved")}
TUNED = {  # the winners of tuning.py, by experiment and variant
    "headline_kuairand": {
        "aggregates + MMoE": "dropout halved",
        "+ sequence": "dropout halved",
        "+ heterogeneous experts": "dropout halved",
        "both": "dropout halved",
        "both, streaming": "rate halved",
        "both, without aggregates": "base",
        "LightGBM": "15 leaves",
    },
    "headline_simulator": {
        "aggregates + MMoE": "rate halved",
        "+ sequence": "rate halved",
        "+ heterogeneous experts": "base",
        "both": "base",
        "both, streaming": "dropout halved",
        "both, without aggregates": "dropout halved",
        "LightGBM": "15 leaves",
    },
    "attention_kuairand": {
        "mean": "rate halved",
        "DIN": "base",
        "MHA": "dropout halved",
        "low-rank MHA": "base",
        "MLA": "base",
        "MLA as published": "rate halved",
    },
    "experts_kuairand": {
        "shared-bottom": "rate halved",
        "MMoE": "rate halved",
        "PLE": "dropout halved",
        "DCN only": "dropout halved",
        "CIN only": "base",
        "the mix": "base",
    },
    "attention_simulator": {
        "mean": "dropout halved",
        "DIN": "dropout halved",
        "MHA": "dropout halved",
        "low-rank MHA": "dropout halved",
        "MLA": "dropout halved",
        "MLA as published": "dropout halved",
    },
    "experts_simulator": {
        "shared-bottom": "base",
        "MMoE": "dropout halved",
        "PLE": "dropout halved",
        "DCN only": "base",
        "CIN only": "base",
        "the mix": "dropout halved",
    },
    "census_income": {
        "single-task, income": "base",
        "single-task, never_married": "base",
        "shared-bottom": "dropout halved",
        "one-gate MoE": "dropout halved",
        "MMoE": "dropout halved",
        "the mix": "dropout halved",
        "LightGBM": "63 leaves",
    },
    "census_education": {
        "single-task, degree": "dropout halved",
        "single-task, never_married": "base",
        "shared-bottom": "dropout halved",
        "one-gate MoE": "dropout halved",
        "MMoE": "base",
        "the mix": "dropout halved",
        "LightGBM": "63 leaves",
    },
}
# These are not tuned. They take another variant's setting, so that the two differ in one thing.
FOLLOWS = dict.fromkeys(("MLA, 2 latents", "MLA, 32 latents", "MLA without the candidate", "MLA without order"), "MLA")


def on(data: str, title: str, choices: tuple[str, ...] = ("simulator", "kuairand")) -> ConfigDict:
    """`quick` is a tiny simulated log and a few steps. It shows that an experiment runs, and nothing else."""
    if data not in (*choices, "quick"):
        raise ValueError(f"After the colon comes one of {', '.join(choices)} and quick, not {data!r}.")
    experiment = default_experiment()
    experiment.title, experiment.primary_seeds, base = title, 5, experiment.base
    base.model.dropout = 0.2  # tuning tries this and half of it
    base.model.next_item_score = False  # it is a sequence model too, and would blur what the variants compare
    match data:
        case "simulator":  # the default log, for every experiment that does not say otherwise
            base.train.epochs = 8  # after 4, most variants have not found the crosses yet
        case "kuairand":
            experiment.title += " on the KuaiRand slice"
            experiment.data, experiment.base = "datasets/kuairand_slice.yaml", kuairand.get_config()
            experiment.base.model.next_item_score = False
            experiment.note = "A long view after a click stands in for an order."
        case "movielens":
            experiment.title += " on MovieLens"
            experiment.data, base.train.epochs = "movielens", 4
            experiment.note = "A rating of 4 or more stands in for a click, and a 5 for an order."
        case "quick":
            experiment.seeds, experiment.primary_seeds = 2, 0
            experiment.note = "The quick size only shows that the experiment runs."
            base.simulator.update(users=800, stores=600, days=28)
            base.data.history_length, base.train.steps, base.train.batch_size = 16, 200, 256
    return experiment


def tasks(data: str) -> tuple[str, str]:
    return TASKS.get(data, ("click", "order"))


def settings(experiment: ConfigDict, variant: str) -> dict[str, dict[str, Any]]:
    """Those that tuning tries."""
    if "lightgbm" in experiment.variants[variant]:
        return {"base": {}, "15 leaves": {"lightgbm.num_leaves": 15}, "63 leaves": {"lightgbm.num_leaves": 63}}
    return {
        "base": {},
        "rate halved": {"train.learning_rate": experiment.base.train.learning_rate / 2},
        "dropout halved": {"model.dropout": experiment.base.model.dropout / 2},
    }


def tuned(experiment: ConfigDict, name: str) -> ConfigDict:
    winners = {variant: settings(experiment, variant)[best] for variant, best in TUNED.get(name, {}).items()}
    winners |= {variant: winners[leader] for variant, leader in FOLLOWS.items() if leader in winners}
    experiment.variants = {key: changes | winners.get(key, {}) for key, changes in experiment.variants.items()}
    return experiment
