"""The results of `bench select`, as Markdown and as a figure."""

from typing import Any

from matplotlib.figure import Figure

from hetero_mmoe.benchmarks.measure import spread
from hetero_mmoe.text_tables import Markdown, TextTable, to_markdown


def tables(results: dict[str, Any]) -> str:
    machine, compared, streamed = results["machine"], [], []
    for record in results["records"]:
        if record["source"] == "Parquet":
            seconds, peak = record["ours"]["median_s"], record.get("peak_bytes")
            per_row = f"{seconds / record['rows'] * 1e6:.1f}"
            streamed.append([record["name"], f"{seconds:.1f}", per_row, f"{peak / 1e9:.2f}" if peak else "-"])
        compared += [[record["name"], peer, *_against(record, peer)] for peer in record["peers"]]
    parts = [f"{machine['processor']}, {machine['cores']} cores.\n"]
    if compared:
        header = ["Work", "Peer", "Ours, s", "Theirs, s", "Ratio", "Same picks"]
        parts.append(to_markdown(TextTable(header, compared)))
    if streamed:
        parts.append(to_markdown(TextTable(["Work", "Seconds", "µs a row", "Peak GB"], streamed)))
    return "\n".join(parts)


def _against(record: dict[str, Any], name: str) -> list[str]:
    if "skipped" in record:
        return [Markdown(record["skipped"]), "", "", ""]
    if not (peer := record["against"].get(name)):
        return [_seconds(record["ours"]), Markdown("needs `pip install 'hetero-mmoe[peers]'`"), "", ""]
    return [_seconds(record["ours"]), _seconds(peer), f"{peer['ratio']:.1f}", "yes" if peer["same_picks"] else "NO"]


def _seconds(timing: dict[str, float]) -> str:
    return f"{timing['median_s']:.3g} {spread(timing)}"


def figure(results: dict[str, Any]) -> Figure:
    bars = [
        (f"{record['name']}: {name}", timing["median_s"], "C0" if name == "ours" else "grey")
        for record in results["records"]
        if "ours" in record
        for name, timing in ({"ours": record["ours"]} | record.get("against", {})).items()
    ]
    drawing = Figure(figsize=(9, 1.2 + 0.32 * len(bars)), layout="constrained")
    panel = drawing.add_subplot(xlabel="seconds")
    if bars:
        names, seconds, colours = zip(*bars, strict=True)
        panel.bar_label(panel.barh(names, seconds, color=colours, log=True), fmt="{:.3g}", padding=3)
    panel.margins(x=0.1)
    panel.invert_yaxis()
    return drawing
