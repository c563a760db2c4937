"""Curves with their quartiles, as SVG."""

from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path

from .results import Plot

_OURS = {"color": "#c1121f", "linewidth": 2.5, "marker": "o", "zorder": 3}
_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#555555", "#8c6d31", "#7b4fb3")
_MARKERS = "s^vDPX<>"


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw(plot: Plot, folder: Path) -> None:
    # Text stays text, and ids are fixed, so the files are small and change only with their figures.
    importlib.import_module("matplotlib").rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "alfwrapper"})
    columns = min(len(plot.panels), 2)
    rows = -(-len(plot.panels) // columns)
    figure = importlib.import_module("matplotlib.figure").Figure(
        (6.5 + 2 * columns, 1.6 + 2.6 * rows), layout="constrained"
    )
    every = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, panel in zip(every.flat, plot.panels):
        for place, (name, curve) in enumerate(panel.curves.items()):
            peer = {"color": _COLOURS[(place - 1) % len(_COLOURS)], "marker": _MARKERS[(place - 1) % len(_MARKERS)]}
            style = _OURS if name == "alfwrapper" else peer
            axes.plot(list(curve), [each.median for each in curve.values()], label=name, markersize=4, **style)
            low, high = zip(*(each.quartiles for each in curve.values()))
            axes.fill_between(list(curve), low, high, color=style["color"], alpha=0.15, linewidth=0)
        axes.set(title=panel.title, xscale="log", yscale="log" if plot.logarithmic else "linear")
        axes.xaxis.set_major_formatter(importlib.import_module("matplotlib.ticker").EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    if not plot.logarithmic:
        every[0, 0].set_ylim(bottom=0)
    for axes in every[-1]:
        axes.set_xlabel(plot.across)
    for axes in every[:, 0]:
        axes.set_ylabel(plot.up)
    handles = every[0, 0].get_legend_handles_labels()
    every[0, -1].legend(*handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{plot.name}.svg", metadata={"Date": None})
