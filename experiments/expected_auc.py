"""Test AUCs of runs on the simulator, without the luck of the labels.

    python experiments/expected_auc.py runs/attention_simulator/runs/*/seed-*

Every test impression counts as a positive and as a negative, each weighted by its true probability. So orders are
judged on all impressions, and not only on the few that happened to be clicked.
"""

import argparse
from pathlib import Path

import numpy as np

from hetero_mmoe import metrics
from hetero_mmoe.devices import runtime
from hetero_mmoe.scoring import scorer as scoring
from hetero_mmoe.storage.saved_model import load_best_model
from hetero_mmoe.storage.workdir import open_workdir


def expected_auc(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> float | None:
    labels = np.repeat([1, 0], len(scores))
    return metrics.auc(labels, np.r_[scores, scores], np.r_[weights * truth, weights * (1 - truth)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdirs", type=Path, nargs="+")
    runtime.set_up()
    for path in parser.parse_args().workdirs:
        workdir = open_workdir(path)
        store, test = workdir.store, workdir.store.rows("test")
        scores = scoring.open_scorer(workdir, store).score(load_best_model(path), test)
        pctr, pcto = (store.impressions[f"truth{task}"][test] for task in range(2))
        click, order = expected_auc(scores[:, 0], pctr, np.ones(len(pctr))), expected_auc(scores[:, 1], pcto, pctr)
        print(f"{path}: click {click:.4f}, order {order:.4f}")
