"""A model's report, and the ranker's sections of it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hetero_mmoe import page
from hetero_mmoe.activity import doing
from hetero_mmoe.data.store import Store
from hetero_mmoe.evaluation import figures
from hetero_mmoe.evaluation.results import cautions, check_alike, evaluate
from hetero_mmoe.metrics import judged_splits, metric_rows, shown, titles
from hetero_mmoe.next_item import report as next_item
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.journal import read_log
from hetero_mmoe.warm_start.start import hide_learned_rows

_EVENTS_LISTED = 8


@doing("Judging the model, and drawing the report")
def write_report(workdir: Workdir, store: Store) -> tuple[dict[str, Any], Path]:
    """Writes evaluation.json and report.html. For other data, their names carry its fingerprint."""
    fingerprint = store.manifest["fingerprint"]
    suffix = "" if fingerprint == workdir.store.manifest["fingerprint"] else f"-{fingerprint[:8]}"
    is_next_item = workdir.store.description.next_item
    check_alike(workdir, store)
    store, left_out = hide_learned_rows(workdir, store)
    results = next_item.evaluate(workdir, store) if is_next_item else evaluate(workdir, store)
    results["warnings"] += left_out + cautions(workdir)
    sections = (next_item.sections if is_next_item else _sections)(workdir, results)
    html = page.render(f"Evaluation of {workdir.path.resolve().name}", sections)
    record, report = workdir.path / f"evaluation{suffix}.json", workdir.path / f"report{suffix}.html"
    outputs.check_json(record, results)
    outputs.check_drawn([report], has_record=record.exists())
    files.write_json(record, results)
    files.write_text(report, html)
    return results, report


def _sections(workdir: Workdir, results: dict[str, Any]) -> Iterator[str]:
    model = workdir.config.model
    encoder = f"The {model.encoder} encoder" + f" with {model.attention}" * (model.encoder in ("joint", "streaming"))
    has_encoder = model.encoder != "none" and workdir.store.description.history and workdir.config.data.history_length
    parts = [encoder if has_encoder else "No encoder", *["lifelong counts"] * workdir.fitted.has_counts]
    parts += ["window aggregates"] * model.window_aggregates
    parts += ["next-item scores"] * workdir.fitted.reads_next_item_scores
    parts += [f"{model.mixture} of experts {', '.join(model.experts)}", f"the model of step {results['step']:,}."]
    yield page.text("; ".join(parts))
    yield from map(page.warning, results["warnings"])

    columns = titles(results)
    yield page.heading("Metrics") + page.table(["split", "task", *columns.values()], metric_rows(results), labels=2)
    yield page.text(
        "A task that is given another is judged only where that one is positive. GAUC averages each user's AUC. "
        "NE is the loss over that of predicting the mean. Calibration is predicted over observed."
    )
    if results["best_attainable"]["test"]:
        yield page.text(
            "The best attainable is the score of the true probabilities, which also know what no log shows."
        )

    names = [task.name for task in workdir.tasks]
    curves = figures.learning_curves(read_log(workdir.path), names, results["step"])
    yield page.heading("Learning curves") + page.image(curves, "Loss and validation metrics by step")
    if results["reliability"]:
        yield page.heading("Reliability") + page.text(
            "Test rows in tenths by score. A calibrated model follows the diagonal."
        )
        yield page.image(figures.reliability(results["reliability"]), "Observed against predicted means")
    yield page.heading("Gate use") + page.text("Each task's mean weight on each expert, over the test rows.")
    yield page.image(figures.gates(results["gates"]), "Mean gate weight by task and expert")

    columns = titles({split: {name: results[split][name] for name in names} for split in judged_splits(results)})
    for group, slices in results["slices"].items():
        rows = [
            [task, name, *(shown(tasks[task].get(metric)) for metric in columns)]
            for task in names
            for name, tasks in slices.items()
        ]
        yield page.heading(f"Test rows by {group}") + page.table(["task", "", *columns.values()], rows, labels=2)
    if results["attention"]:
        yield from _attention(results["attention"])


def _attention(example: dict[str, Any]) -> Iterator[str]:
    events, scores = example["events"], ", ".join(f"{task} {p:.3f}" for task, p in example["scores"].items())
    yield page.heading("What one candidate attended to")
    yield page.text(
        f"A top-scored test row ({scores}), and its final attention to {len(events)} events, as a mean of the heads. "
        f"The null slot takes {example['null_slot']:.0%}. The table has the events with the most weight. "
        "It leaves out the user's columns, and hides ids that no other user has."
    )
    yield page.image(figures.attention(example), "Attention to each past event")
    names = list(events[0]["cells"])
    rows = [["candidate", "", *(example["candidate"].get(name, "") for name in names), ""]]
    for i, event in sorted(enumerate(events), key=lambda item: -item[1]["weight"])[:_EVENTS_LISTED]:
        rows.append(
            [f"{len(events) - i} back", _age(event["age_s"]), *event["cells"].values(), f"{event['weight']:.1%}"]
        )
    yield page.table(["", "age", *(name.lstrip("@") for name in names), "attention"], rows, labels=2 + len(names))


def _age(seconds: float) -> str:
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= pair[0]), (1, "s"))
    return f"{seconds / size:.0f} {unit}"
