"""Plots as SVG data addresses. The user's text stays out of them: a page sets it, in any script."""

import base64
import io
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from metriclab.reports import colours
from metriclab.reports.discovery import Scores
from metriclab.reports.naming import recall_ks

Arguments = ParamSpec("Arguments")
Series = tuple[list[float], list[float]]  # steps, values

_STYLE = {
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "text.color": colours.INK,
    "axes.axisbelow": True,
    "axes.edgecolor": colours.FAINT,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": colours.MUTED,
    "grid.color": colours.RULE,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "metriclab",  # so that a run always gives the same page
    "xtick.color": colours.MUTED,
    "ytick.color": colours.MUTED,
    "ytick.left": False,
} | {f"axes.spines.{side}": False for side in ("left", "right", "top")}


def _plot(
    width: float, height: float
) -> Callable[[Callable[Concatenate[Axes, Arguments], None]], Callable[Arguments, str]]:
    """Turn a function that draws on axes into one that returns the picture. Sizes are in inches."""

    def decorate(draw: Callable[Concatenate[Axes, Arguments], None]) -> Callable[Arguments, str]:
        @wraps(draw)
        def plot(*args: Arguments.args, **named: Arguments.kwargs) -> str:
            file = io.BytesIO()
            with matplotlib.style.context(_STYLE, after_reset=True):
                figure = Figure((width, height))
                figure.subplots_adjust(0.5 / width, 0.42 / height, 1 - 0.15 / width, 0.89)
                draw(figure.add_subplot(), *args, **named)
                figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
            return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"

        return plot

    return decorate


@_plot(4.9, 2.7)
def recall(axes: Axes, scores: Scores, baseline: Scores | None, baseline_name: str) -> None:
    ks = recall_ks(scores)
    for name, shown, colour in [
        ("This run", scores, colours.ACCENT),
        (baseline_name, baseline, colours.FAINT),
    ]:
        if shown:
            values = [shown[f"recall@{k}"] for k in ks]
            axes.plot(ks, values, "o-", color=colour, label=name, clip_on=False, zorder=3 + (shown is scores))
    axes.set(xscale="log", xlabel="K")
    axes.set_xticks(ks, map(str, ks))
    axes.minorticks_off()
    _show_percent(axes)
    _legend(axes)


@_plot(4.9, 2.7)
def similarities(axes: Axes, positive: np.ndarray, negative: np.ndarray) -> None:
    edges = np.histogram_bin_edges(np.concatenate([positive, negative]).round(6), 50)
    for name, values, colour in [
        ("Same class", positive, colours.RIGHT),
        ("Other class", negative, colours.WRONG),
    ]:
        if len(values):
            fractions = np.histogram(values, edges)[0] / len(values)
            axes.stairs(fractions, edges, fill=True, color=colour, alpha=0.45, linewidth=0, label=name)
    axes.set_xlabel("Cosine similarity")
    _show_percent(axes)
    _legend(axes)


@_plot(4.9, 2.3)
def validation(axes: Axes, series: dict[str, Series], kept: int | None) -> None:
    for (name, (steps, values)), colour in zip(series.items(), colours.CLASSES, strict=False):
        axes.plot(
            steps, values, "o-", color=colour, label=name, markevery=1 + len(steps) // 30, clip_on=False
        )
    if kept is not None:
        axes.axvline(kept, color=colours.MUTED, linestyle=":", linewidth=1, label="Kept")
    _show_percent(axes)
    _legend(axes)
    _count_steps(axes)


def _curve(axes: Axes, series: Series) -> None:
    axes.plot(*series, color=colours.ACCENT, linewidth=1.2, marker="o" * (len(series[0]) == 1))
    axes.locator_params("y", nbins=5)
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))
    _count_steps(axes)


curve, small_curve = _plot(4.9, 2.3)(_curve), _plot(3.2, 1.6)(_curve)


def _show_percent(axes: Axes) -> None:
    low, high = axes.get_ylim()
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(100 * max(low, 0), 100 * min(high, 1))
    axes.set_yticks(np.divide(ticks, 100), [f"{tick:g}%" for tick in ticks])
    axes.set_ylim(ticks[0] / 100, ticks[-1] / 100)


def _count_steps(axes: Axes) -> None:
    axes.set_xlabel("Step", labelpad=2)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _legend(axes: Axes) -> None:
    """Above the axes, where it covers nothing."""
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1.01), ncols=3, borderaxespad=0, borderpad=0.3)
