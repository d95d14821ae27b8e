"""The report: one HTML file that needs no other. All text goes through `escape`."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from hetero_mmoe import files
from hetero_mmoe.data.store import Store
from hetero_mmoe.evaluation import figures
from hetero_mmoe.evaluation.results import evaluate
from hetero_mmoe.metrics import TITLES, metric_rows, shown
from hetero_mmoe.training.journal import read_log
from hetero_mmoe.workdir import Workdir

_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
_EVENTS_LISTED = 8


def write_report(workdir: Workdir, store: Store) -> tuple[dict[str, Any], Path]:
    """Writes evaluation.json and report.html. For other data, their names carry its fingerprint."""
    fingerprint = store.manifest["fingerprint"]
    suffix = "" if fingerprint == workdir.store.manifest["fingerprint"] else f"-{fingerprint[:8]}"
    results, title = evaluate(workdir, store), escape(f"Evaluation of {workdir.path.resolve().name}")
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        body = "\n".join(_sections(workdir, results))
    style = (Path(__file__).parent / "report.css").read_text(encoding="utf-8")
    page = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n{body}\n</html>\n"
    )
    files.write_json(workdir.path / f"evaluation{suffix}.json", results)
    files.write_text(report := workdir.path / f"report{suffix}.html", page)
    return results, report


def _sections(workdir: Workdir, results: dict[str, Any]) -> Iterator[str]:
    model = workdir.config.model
    encoder = f"The {model.encoder} encoder with {model.attention}" if results["attention"] else "No history"
    yield _text(f"{encoder}; experts {', '.join(model.experts)}; the model of step {results['step']:,}.")
    yield from (f'<p class="warning">{escape(warning)}</p>' for warning in results["warnings"])

    yield "<h2>Metrics</h2>" + _table(["split", "task", *TITLES.values()], metric_rows(results), labels=2)
    yield _text(
        "A task that is given another is judged only where that one is positive. GAUC averages each user's AUC. "
        "NE is the log-loss over that of predicting the mean. Calibration is predicted over observed positives."
    )
    if results["best_attainable"]["test"]:
        yield _text("The best attainable is the score of the true probabilities, which also know what no log shows.")

    curves = figures.learning_curves(read_log(workdir.path), list(results["test"]), results["step"])
    yield "<h2>Learning curves</h2>" + _image(curves, "Loss and validation metrics by step")
    if results["reliability"]:
        yield "<h2>Reliability</h2>" + _text("Test rows in tenths by score. A calibrated model follows the diagonal.")
        yield _image(figures.reliability(results["reliability"]), "Observed against predicted rates")
    yield "<h2>Gate use</h2>" + _text("Each task's mean weight on each expert, over the test rows.")
    yield _image(figures.gates(results["gates"]), "Mean gate weight by task and expert")

    for group, slices in results["slices"].items():
        rows = [
            [task, name, *(shown(tasks[task][metric]) for metric in TITLES)]
            for task in results["test"]
            for name, tasks in slices.items()
        ]
        yield f"<h2>Test rows by {escape(group)}</h2>" + _table(["task", "", *TITLES.values()], rows, labels=2)
    if results["attention"]:
        yield from _attention(results["attention"])


def _attention(example: dict[str, Any]) -> Iterator[str]:
    events, scores = example["events"], ", ".join(f"{task} {p:.3f}" for task, p in example["scores"].items())
    yield "<h2>What one candidate attended to</h2>"
    yield _text(
        f"A top-scored test row ({scores}), and its final attention to {len(events)} events, as a mean of the heads. "
        f"The null slot takes {example['null_slot']:.0%}. The table has the events with the most weight."
    )
    yield _image(figures.attention(example), "Attention to each past event")
    names = list(events[0]["cells"])
    rows = [["candidate", "", *(example["candidate"].get(name, "") for name in names), ""]]
    for i, event in sorted(enumerate(events), key=lambda item: -item[1]["weight"])[:_EVENTS_LISTED]:
        rows.append(
            [f"{len(events) - i} back", _age(event["age_s"]), *event["cells"].values(), f"{event['weight']:.1%}"]
        )
    yield _table(["", "age", *(name.lstrip("@") for name in names), "attention"], rows, labels=2 + len(names))


def _age(seconds: float) -> str:
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= pair[0]), (1, "s"))
    return f"{seconds / size:.0f} {unit}"


def _text(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = [' class="label"' * (i < labels) for i in range(len(cells))]
        return "<tr>" + "".join(f"<{tag}{k}>{escape(c)}</{tag}>" for k, c in zip(kinds, cells, strict=True)) + "</tr>"

    lines = "\n".join([line("th", header), *(line("td", row) for row in rows)])
    return f'<div class="scrolls"><table>\n{lines}\n</table></div>'


def _image(figure: Figure, description: str) -> str:
    figure.savefig(drawing := io.BytesIO(), format="svg", metadata={"Date": None})
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}">'
