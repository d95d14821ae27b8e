"""The evaluation of a next-item model, and the sections of its report."""

from collections.abc import Iterator
from typing import Any

from hetero_mmoe import page
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.data.store import Store
from hetero_mmoe.evaluation import figures
from hetero_mmoe.evaluation.results import FORMAT_VERSION, group_by_history_length
from hetero_mmoe.metrics import metric_rows, shown, titles
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer
from hetero_mmoe.next_item.results import RARE, evaluate_recommender
from hetero_mmoe.next_item.settings import DEFAULT_ENCODER
from hetero_mmoe.scoring.task_metrics import TaskMetrics, compute_task_metrics
from hetero_mmoe.storage.saved_model import find_best_step, load_best_model
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.journal import read_log


def build_recommender_results(workdir: Workdir, store: Store) -> dict[str, Any]:
    """Returns the metrics of the validation and test rows, with baselines, and the test rows' by history length."""
    results, ranks = evaluate_recommender(CatalogueScorer(workdir, store), load_best_model(workdir.path))
    test = store.rows("test")
    masks = group_by_history_length(store, test)
    by_length = {name: compute_task_metrics(store, test, ranks["test"], mask) for name, mask in masks.items()}
    return {
        "format_version": FORMAT_VERSION,
        "step": find_best_step(workdir.path),
        "catalogue": len(store.catalogue),
        **results,
        "slices": {"history length": by_length},
    }


def render_recommender_sections(workdir: Workdir, results: dict[str, Any]) -> Iterator[str]:
    task = workdir.store.description.next_item
    assert task is not None
    encoder = _describe_encoder(workdir.config.model)
    yield page.text(f"{encoder}; {results['catalogue']:,} items; the model of step {results['step']:,}.")
    yield from map(page.warning, results["warnings"])

    columns = titles(results)
    sentences = ["Each event's item is ranked among all items, after those that it ties with."]
    if not task.repeats:
        sentences.append("Items that the user has had are left out, for the baselines too.")
    sentences.append("Coverage is the share of the items that are in some top 10.")
    yield page.heading("Metrics")
    yield page.table(["split", "task", *columns.values()], metric_rows(results), labels=2)
    yield page.text(" ".join(sentences))

    metric_titles = {"hr@10": "Validation HR@10", "ndcg@10": "Validation NDCG@10"}
    log = read_log(workdir.path)
    curves = figures.draw_learning_curves(log, [task.name], results["step"], "Training loss per event", metric_titles)
    yield page.heading("Learning curves")
    yield page.image(curves, "Loss and validation metrics by step")

    del columns["coverage@10"]  # which only a whole split has
    yield from _render_groups("kind of item", results["items"]["test"], task.name, columns)
    yield page.text(f"A new item has no event in training, and a rare one has at most {RARE}.")
    for grouping, groups in results["slices"].items():
        yield from _render_groups(grouping, groups, task.name, columns)


def _describe_encoder(config: ModelConfig) -> str:
    if config.encoder != DEFAULT_ENCODER:
        return f"The encoder {config.encoder}"
    return "The streaming encoder" if config.attention == "mla" else "Causal self-attention"


def _render_groups(grouping: str, groups: dict[str, TaskMetrics], task: str, columns: dict[str, str]) -> Iterator[str]:
    rows = []
    for name, by_task in groups.items():
        if by_task[task]["rows"]:
            rows.append([name, *(shown(by_task[task][metric]) for metric in columns)])
    yield page.heading(f"Test rows by {grouping}")
    yield page.table(["", *columns.values()], rows, labels=1)
