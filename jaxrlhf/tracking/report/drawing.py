"""Draws a chart as inline SVG. Titles and legends are left to the page, so no one's text ever gets into an SVG."""

import io
import re
import threading
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from jaxrlhf.tracking.report.curves import Chart, Curve

# All of these can be read on a light page and on a dark one.
_RUN_COLORS = ("#3b7ddd", "#e8702a", "#1fa37a", "#c85bb4", "#c9a100", "#8168e0", "#e04b5a", "#2aa7c4")
_GREY = "#7d8694"
_RINGS: dict[str, Any] = {"markersize": 4.5, "markerfacecolor": "white", "markeredgewidth": 1.3, "elinewidth": 1.1}

_lock = threading.Lock()  # Figures share Matplotlib's caches of fonts and text.


def run_color(index: int) -> str:
    return _RUN_COLORS[index % len(_RUN_COLORS)]


def held_out_color(index: int, runs: int) -> str:
    """A second colour for a lone run. In a comparison it is the run's own, since colour tells the runs apart."""
    return run_color(index if runs > 1 else 1)


def to_svg(chart: Chart) -> str:
    text = io.StringIO()
    with _lock:
        # Not `savefig`, which draws twice and follows the user's settings for saving.
        FigureCanvasSVG(draw(chart)).print_svg(text, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # These ids would repeat from chart to chart.


def draw(chart: Chart) -> Figure:
    figure = Figure(figsize=(4, 2.5), frameon=False)
    axes = figure.add_axes((0.135, 0.17, 0.83, 0.8), frameon=False)  # Fixed margins: a layout pass doubles the time.
    axes.set_xlabel("step" if chart.by_step else "KL, nats per completion", color=_GREY, fontsize=8, labelpad=3)
    axes.tick_params(length=0, labelsize=8, labelcolor=_GREY)
    axes.grid(axis="y" if chart.by_step else "both", color=_GREY, alpha=0.22, linewidth=0.6)
    axes.set_axisbelow(True)
    for axis, whole in ((axes.xaxis, chart.by_step), (axes.yaxis, False)):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1 if whole else 3))
        axis.set_major_formatter(FuncFormatter(_tick_label))
    for index, curve in enumerate(chart.curves):
        if chart.by_step:
            _draw_line(axes, curve, run_color(index))
        else:  # KL goes back and forth, which would tangle a line.
            axes.plot(*curve.training.T[:2], "o", color=run_color(index), alpha=0.5, markersize=4, markeredgewidth=0)
        if len(curve.held_out):
            x, y, x_error, y_error = curve.held_out.T
            color = held_out_color(index, len(chart.curves))
            axes.errorbar(x, y, _if_any(y_error), _if_any(x_error), fmt="o", color=color, zorder=3, **_RINGS)
    return figure


def _draw_line(axes: Axes, curve: Curve, color: str) -> None:
    x, y, low, high = curve.training.T
    known = np.pad(~np.isnan(y), 1)
    if not known.any():
        return
    alone = known[1:-1] & ~known[:-2] & ~known[2:]  # A line cannot show a point between two gaps.
    axes.plot(x, y, color=color, linewidth=1.3, marker=".", markevery=alone.tolist())
    if (high > low).any():
        axes.fill_between(x, low, high, color=color, alpha=0.16, linewidth=0)


def _if_any(errors: np.ndarray) -> np.ndarray | None:
    return None if np.isnan(errors).all() else errors


def _tick_label(value: float, _position: int) -> str:
    """Short enough for the fixed margin, with no factor or offset written elsewhere."""
    if 1e4 <= abs(value) < 1e7:
        return f"{value / 1000:.5g}k"
    return f"{value:.5g}".replace("e-0", "e-").replace("e+0", "e")
