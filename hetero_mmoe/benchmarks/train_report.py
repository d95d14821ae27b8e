"""The results of `bench train`, as Markdown and as a figure."""

from typing import Any

from matplotlib.figure import Figure

from hetero_mmoe.benchmarks.measure import spread
from hetero_mmoe.text_tables import Markdown, TextTable, to_markdown


def tables(results: dict[str, Any]) -> str:
    def speed(side: dict[str, Any]) -> str:
        if side.get("skipped"):
            return Markdown(side["skipped"])
        return f"{side['rows_per_s']:,.0f} {spread(side)}"

    machine, comparisons = results["machine"], results["comparisons"]
    sides = [c[side] for c in comparisons for side in ("first", "second")]
    setting = sorted({f"device {side['device']}" for side in sides if "device" in side})
    setting += sorted({f"{name} {version}" for side in sides for name, version in side.get("versions", {}).items()})
    rows = [
        [c["name"], speed(c["first"]), speed(c["second"]), f"{c['ratio']:.2f}" if c["ratio"] else "-"]
        for c in comparisons
    ]
    table = to_markdown(
        TextTable(["Comparison", "First, rows/s", "Second, rows/s", "Step time, second over first"], rows)
    )
    return f"{machine['processor']}, {machine['cores']} cores; {', '.join(setting)}.\n\n{table}"


def figure(results: dict[str, Any]) -> Figure:
    ratios = {c["name"]: c["ratio"] for c in results["comparisons"] if c["ratio"]}
    drawing = Figure(figsize=(10, 1.2 + 0.35 * len(ratios)), layout="constrained")
    panel = drawing.add_subplot(xlabel="step time of the second over that of the first")
    panel.bar_label(panel.barh(list(ratios), list(ratios.values())), fmt="{:.2f}", padding=3)
    panel.axvline(1, color="grey", linestyle=":")
    panel.margins(x=0.15)
    panel.invert_yaxis()
    return drawing
