"""The figures of a campaign's report, each from one target's results, and each narrow enough for a phone."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hetero_mmoe.campaign.words import short

MOST_SHOWN = 30
_WIDTH, _LONGEST_NAME = 4.4, 24


def title(model: str) -> str:
    return model.replace("_", " ").capitalize().replace("bayes", "Bayes")


def _panel(name: str, height: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    figure.suptitle(name, fontsize=11)
    return figure, figure.add_subplot()


def rates(pick: dict[str, Any]) -> Figure:
    """A bar for each group of a column's values, with its 95% interval, and a line for everybody."""
    groups = pick["groups"]
    figure, panel = _panel(short(pick["feature"], 44), 0.75 + 0.2 * len(groups))
    rows, responders = (np.array([group[key] for group in groups]) for key in ("rows", "responders"))
    panel.barh(places := range(len(groups)), responders / rows, color="#7fa8d4")
    panel.hlines(places, *np.transpose([group["rate_interval"] for group in groups]), color="#1c2430", linewidth=0.8)
    panel.axvline(responders.sum() / rows.sum(), color="grey", linestyle=":")
    panel.set_yticks(places, [short(group["words"], 32) for group in groups], fontsize=9)
    panel.set(ylim=(len(groups) - 0.4, -0.6), xlim=(0, None))
    panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(lambda x, _: f"{100 * x:g}%")
    panel.tick_params("x", labelsize=9)
    return figure


def lift(results: dict[str, Any]) -> Figure:
    figure, bars = _panel("Lift by decile, with 95% intervals")
    deciles = range(1, len(results["lift"]) + 1)
    bars.bar(deciles, [tenth["lift"] for tenth in results["lift"]], color="#7fa8d4")
    lows, highs = np.transpose([tenth["lift_interval"] for tenth in results["lift"]])
    bars.vlines(deciles, lows, highs, color="#1c2430", linewidth=0.8)
    bars.axhline(1, color="grey", linestyle=":")
    bars.set(xlabel="decile of the list (1 is the top)", ylabel="times the average rate", xticks=range(1, 11))
    return figure


def reached(results: dict[str, Any]) -> Figure:
    (figure, gains), tenths = _panel("Responders reached"), results["lift"]
    contacted = np.cumsum([0, *(tenth["rows"] for tenth in tenths)]) / results["test"]["rows"]
    gains.plot(contacted, [0, *(tenth["reached"] for tenth in tenths)], "o-", label="from the top of the list")
    gains.plot([0, 1], [0, 1], color="grey", linestyle=":", label="at random")
    gains.set(xlabel="people contacted", ylabel="responders reached")
    gains.legend(frameon=False, loc="lower right")
    gains.xaxis.set_major_formatter(PercentFormatter(1))
    gains.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def how_many(results: dict[str, Any]) -> Figure:
    (figure, aucs), curves = _panel("Validation AUC against K"), results["validation_auc"]
    for kind, curve in curves["models"].items():
        aucs.plot(curves["k"], curve, "o-", markersize=3, label=title(kind))
    aucs.axvline(results["k"], color="grey", linestyle=":", label="chosen")
    aucs.set(xlabel="columns (K)", ylabel="AUC")
    aucs.legend(frameon=False, fontsize="small")
    aucs.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def decay(results: dict[str, Any]) -> Figure:
    figure, panel = _panel("Relevance decay")
    names, relevance = zip(*results["relevance"], strict=True)
    places = np.array([names.index(pick["feature"]) for pick in results["picks"]])
    panel.plot(np.arange(len(names)) + 1, relevance, color="grey", label="all columns")
    panel.plot(places + 1, np.take(relevance, places), "o", color="C3", markersize=4, label="picks")
    panel.set(xlabel="rank by relevance alone", ylabel="relevance", xscale="log" if len(names) > 50 else "linear")
    if len(names) <= 50:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.xaxis.set_major_formatter("{x:,g}")
    panel.legend(frameon=False, fontsize="small")
    return figure


def correlation(found: dict[str, Any], name: str) -> Figure:
    figure, panel = _panel(f"{name}: mean {found['mean']:.2f}", _WIDTH - 0.3)
    names = [short(name, _LONGEST_NAME) for name in found["features"][:MOST_SHOWN]]
    image = panel.imshow(np.array(found["matrix"])[:MOST_SHOWN, :MOST_SHOWN], cmap="Blues", vmin=0, vmax=1)
    size = 8 if len(names) <= 15 else 5
    panel.set_xticks(range(len(names)), names, rotation=90, fontsize=size)
    panel.set_yticks(range(len(names)), names, fontsize=size)
    figure.colorbar(image, ax=panel, shrink=0.7)
    return figure
