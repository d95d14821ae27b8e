"""The figures of a campaign's report, each from one target's results."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hetero_mmoe import page

MOST_SHOWN = 30
_LONGEST_NAME = 24


def title(model: str) -> str:
    return model.replace("_", " ").capitalize().replace("bayes", "Bayes")


def lift(results: dict[str, Any]) -> Figure:
    tenths = results["lift"]
    figure, (bars, gains) = page.panels(["Lift by decile", "Responders reached"])
    drawn = bars.bar(range(1, len(tenths) + 1), [tenth["lift"] for tenth in tenths])
    bars.bar_label(drawn, fmt="{:.1f}", fontsize="small")
    bars.axhline(1, color="grey", linestyle=":")
    bars.set(xlabel="decile of the list (1 is the top)", ylabel="times the average rate", xticks=range(1, 11))
    contacted = np.cumsum([0, *(tenth["rows"] for tenth in tenths)]) / results["test"]["rows"]
    gains.plot(contacted, [0, *(tenth["reached"] for tenth in tenths)], "o-", label="from the top of the list")
    gains.plot([0, 1], [0, 1], color="grey", linestyle=":", label="at random")
    gains.set(xlabel="people contacted", ylabel="responders reached")
    gains.legend(frameon=False, loc="lower right")
    gains.xaxis.set_major_formatter(PercentFormatter(1))
    gains.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def how_many(results: dict[str, Any]) -> Figure:
    figure, (aucs, decay) = page.panels(["Validation AUC against K", "Relevance decay"])
    curves = results["validation_auc"]
    for kind, curve in curves["models"].items():
        aucs.plot(curves["k"], curve, "o-", markersize=3, label=title(kind))
    aucs.axvline(results["k"], color="grey", linestyle=":", label="chosen")
    aucs.set(xlabel="columns (K)", ylabel="AUC")
    aucs.legend(frameon=False, fontsize="small")
    aucs.xaxis.set_major_locator(MaxNLocator(integer=True))

    names, relevance = zip(*results["relevance"], strict=True)
    places = np.array([names.index(pick["feature"]) for pick in results["picks"]])
    decay.plot(np.arange(len(names)) + 1, relevance, color="grey", label="all columns")
    decay.plot(places + 1, np.take(relevance, places), "o", color="C3", markersize=4, label="picks")
    decay.set(xlabel="rank by relevance alone", ylabel="relevance", xscale="log" if len(names) > 50 else "linear")
    if len(names) <= 50:
        decay.xaxis.set_major_locator(MaxNLocator(integer=True))
    decay.xaxis.set_major_formatter("{x:,g}")
    decay.legend(frameon=False, fontsize="small")
    return figure


def correlation(results: dict[str, Any]) -> Figure:
    count = min(results["k"], MOST_SHOWN)
    figure = Figure(figsize=(10, 3.6 + 0.06 * count), layout="constrained")
    panels = figure.subplots(1, 2)
    for panel, group, words in zip(panels, ("picks", "top"), ("The picks", "The top by relevance alone"), strict=True):
        found = results["correlation"][group]
        image = panel.imshow(np.array(found["matrix"])[:count, :count], cmap="Blues", vmin=0, vmax=1)
        names = [_short(name) for name in found["features"][:count]]
        size = 9 if count <= 15 else 6
        panel.set_xticks(range(count), names, rotation=90, fontsize=size)
        panel.set_yticks(range(count), names, fontsize=size)
        panel.set_title(f"{words}: mean {found['mean']:.2f}")
    figure.colorbar(image, ax=panels, label="absolute correlation", shrink=0.8)
    return figure


def _short(name: str) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 2]}…{name[1 - _LONGEST_NAME // 2 :]}"
