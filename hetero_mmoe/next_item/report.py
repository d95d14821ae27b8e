"""The evaluation of a next-item model, and the sections of its report."""

from collections.abc import Iterator
from typing import Any

from hetero_mmoe import page
from hetero_mmoe.data.store import Store
from hetero_mmoe.evaluation import figures
from hetero_mmoe.evaluation.results import FORMAT_VERSION, by_history_length
from hetero_mmoe.metrics import metric_rows, shown, titles
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer
from hetero_mmoe.next_item.results import RARE, evaluate_recommender
from hetero_mmoe.scoring.task_metrics import metrics_by_task
from hetero_mmoe.storage.saved_model import best_model, best_step
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.journal import read_log


def evaluate(workdir: Workdir, store: Store) -> dict[str, Any]:
    """Returns the metrics of the validation and test rows, with baselines, and the test rows' by history length."""
    results, ranks = evaluate_recommender(CatalogueScorer(workdir, store), best_model(workdir.path))
    test = store.rows("test")
    lengths = {x: metrics_by_task(store, test, ranks["test"], at) for x, at in by_history_length(store, test).items()}
    about = {"format_version": FORMAT_VERSION, "step": best_step(workdir.path), "catalogue": len(store.catalogue)}
    return about | results | {"slices": {"history length": lengths}}


def sections(workdir: Workdir, results: dict[str, Any]) -> Iterator[str]:
    task, columns = workdir.store.description.next_item, titles(results)
    assert task is not None
    encoder = "The streaming encoder" if workdir.config.model.attention == "mla" else "Causal self-attention"
    yield page.text(f"{encoder}; {results['catalogue']:,} items; the model of step {results['step']:,}.")
    yield from map(page.warning, results["warnings"])
    yield page.heading("Metrics") + page.table(["split", "task", *columns.values()], metric_rows(results), labels=2)
    yield page.text(
        "Each event's item is ranked among all items, after those that it ties with. "
        + "Items that the user has had are left out, for the baselines too. " * (not task.repeats)
        + "Coverage is the share of the items that are in some top 10."
    )
    curves = figures.next_item_curves(read_log(workdir.path), task.name, results["step"])
    yield page.heading("Learning curves") + page.image(curves, "Loss and validation metrics by step")

    del columns["coverage@10"]
    groups = {"kind of item": results["items"]["test"], **results["slices"]}
    for group, slices in groups.items():
        rows = [
            [name, *(shown(x[task.name][key]) for key in columns)] for name, x in slices.items() if x[task.name]["rows"]
        ]
        yield page.heading(f"Test rows by {group}") + page.table(["", *columns.values()], rows, labels=1)
        if group == "kind of item":
            yield page.text(f"A new item has no event in training, and a rare one has at most {RARE}.")
