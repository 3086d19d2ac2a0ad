"""The report's charts, drawn by matplotlib as SVG. Titles and legends are HTML, so no user's text reaches the SVG."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from launcher.runs.outputs import BestStep
from launcher.runs.report.summary import RunSummary

# Okabe and Ito's colors, which stay distinct with color blindness.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999933")
_DASHES = ("solid", "dashed", "dotted")
_GRAY = "#6b7280"
_BEST_COLOR = "#111827"
_MAX_POINTS = 400
_MAX_MARKED_POINTS = 12
_THROUGHPUT = "tokens_per_second"
_MEMORY = "peak_memory_gib"
# These charts come first. Any other metric that a technique logs gets a chart under its own name.
_TITLES = {
    "loss": "Loss",
    "val_loss": "Validation loss",
    "kl": "KL divergence",
    "val_kl": "Validation KL divergence",
    "reward": "Reward",
    "accuracy": "Accuracy",
    "learning_rate": "Learning rate",
    _THROUGHPUT: "Throughput (tokens/s)",
    _MEMORY: "Peak memory (GiB)",
    "grad_norm": "Gradient norm",
}
_NOT_DRAWN = ("step", "seconds", "tokens", "skipped")
_RC_PARAMS = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 6),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#e5e7eb",
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _GRAY),
}
Points = NDArray[np.float64]  # [count, 2]: the step and the value.


@dataclass(frozen=True)
class LineStyle:
    label: str  # In the legend.
    color: str
    dashes: str = "solid"

    @classmethod
    def of_run(cls, index: int, label: str) -> "LineStyle":
        return cls(label, _COLORS[index % len(_COLORS)], _DASHES[index // len(_COLORS) % len(_DASHES)])


@dataclass(frozen=True)
class Chart:
    metric: str  # Plotted against the step.
    title: str
    svg: Markup
    legend: list[LineStyle]
    is_main: bool


def _points(run: RunSummary, metric: str) -> Points:
    """Return a metric's values by step. One that was not finite is NaN, which leaves a gap."""
    if metric == _THROUGHPUT:
        pairs = [(row["step"], row["tokens"] / row["seconds"]) for row in run.rows if row["seconds"]]
    else:
        pairs = [
            (row["step"], row[metric]) for row in [{"step": 0, **run.initial_validation}, *run.rows] if metric in row
        ]
    return np.array(pairs, dtype=float).reshape(-1, 2)


def _plot(axes: Any, points: Points, style: LineStyle, gid: str) -> None:
    if len(points) > _MAX_POINTS:  # Draw means, with a band that keeps spikes in sight.
        finite = points[np.isfinite(points[:, 1])]
        groups = np.array_split(finite, min(_MAX_POINTS, len(finite)))
        points = np.array([group.mean(axis=0) for group in groups])
        lows = [group[:, 1].min() for group in groups]
        highs = [group[:, 1].max() for group in groups]
        axes.fill_between(points[:, 0], lows, highs, color=style.color, alpha=0.18, linewidth=0)
    marker = "o" if len(points) <= _MAX_MARKED_POINTS else ""
    axes.plot(*points.T, color=style.color, ls=style.dashes, linewidth=1.5, marker=marker, markersize=3.5, gid=gid)


def _draw_svg(
    name: str, curves: list[tuple[LineStyle, Points]], restarts: list[int], best: list[BestStep], *, from_zero: bool
) -> Markup:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context({**_RC_PARAMS, "svg.hashsalt": name}):
        figure = Figure(figsize=(4.6, 2.7))
        axes = figure.add_axes((0.13, 0.16, 0.84, 0.77), xlabel="step")
        for index, (style, points) in enumerate(curves):
            _plot(axes, points, style, gid=f"{name}-curve-{index}")
        for step in restarts:
            axes.axvline(step + 0.5, color=_GRAY, linestyle="dotted", linewidth=1)
        for index, each in enumerate(best):
            axes.plot(each.step, each.value, "*", color=_BEST_COLOR, markersize=12, gid=f"{name}-best-{index}")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if from_zero:
            axes.set_ylim(0, 1.1 * axes.dataLim.ymax or 1)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup("<svg" + text.getvalue().partition("<svg")[2])


def _curves(runs: Sequence[RunSummary], styles: Sequence[LineStyle], metric: str) -> Iterator[tuple[LineStyle, Points]]:
    """Yield one curve for each run. A single run also gets its validation or planned values."""
    if len(runs) > 1:
        yield from zip(styles, (_points(run, metric) for run in runs), strict=True)
        return
    run = runs[0]
    points = _points(run, metric)
    yield LineStyle("measured" if metric == _MEMORY else "training", _COLORS[0]), points
    yield LineStyle("validation", _COLORS[1]), _points(run, f"val_{metric}")
    if metric == _MEMORY and run.planned_memory_gib and len(points):
        steps = np.linspace(points[0, 0], points[-1, 0], _MAX_MARKED_POINTS + 1)  # Too many to get markers.
        planned = np.column_stack([steps, np.full_like(steps, run.planned_memory_gib)])
        yield LineStyle("planned", _COLORS[1], "dashed"), planned


def _metrics_to_draw(runs: Sequence[RunSummary]) -> list[str]:
    logged = dict.fromkeys(name for run in runs for row in run.rows for name in row if name not in _NOT_DRAWN)
    if len({row.get("world_size") for run in runs for row in run.rows}) < 2:
        logged.pop("world_size", None)
    beside_training = {f"val_{name}" for name in logged} if len(runs) == 1 else set()
    ordered = dict.fromkeys([*(name for name in _TITLES if name in logged or name == _THROUGHPUT), *logged])
    return [name for name in ordered if name not in beside_training]


def draw_charts(runs: Sequence[RunSummary], styles: Sequence[LineStyle]) -> list[Chart]:
    """Draw one chart for each logged metric. Several runs are overlaid, each in its own style."""
    charts: list[Chart] = []
    is_single = len(runs) == 1
    restarts = [start.from_step for start in runs[0].starts if start.from_step] if is_single else []
    for index, metric in enumerate(_metrics_to_draw(runs)):
        curves = [(style, points) for style, points in _curves(runs, styles, metric) if np.isfinite(points[:, 1]).any()]
        if not curves:
            continue
        legend = [style for style, _ in curves] if is_single and len(curves) > 1 else []
        if restarts and not charts:
            legend.append(LineStyle("restart", _GRAY, "dotted"))
        drawn = (metric, f"val_{metric}") if is_single else (metric,)
        best = [run.best for run in runs if run.best and run.best.metric in drawn]
        svg = _draw_svg(
            f"chart-{index}", curves, restarts, best, from_zero=metric in (_THROUGHPUT, _MEMORY, "learning_rate")
        )
        title = _TITLES.get(metric, metric) + (" (\N{BLACK STAR} best step)" if best else "")
        charts.append(Chart(metric, title, svg, legend, is_main=metric in _TITLES or bool(best)))
    return charts
