"""Plots, as SVG."""

import io
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vtssl.console import printable
from vtssl.evaluation.few_labels import LABELS
from vtssl.reporting.summary import Mean, Summary
from vtssl.settings.sweeps import label

_MOST_POINTS = 120
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#d9c90f", "#222222")

_INK, _TRAINING, _VALIDATION = "#5c6470", "#1f5fbf", "#d1620a"
_DOTTED: dict[str, Any] = {"linewidth": 1.4, "marker": "o", "markersize": 3.5}


def loss_curve(rows: Sequence[Mapping[str, Any]], term: str) -> bytes:
    """Plots a term against the step. In a long run each point is the mean over a stretch of steps."""
    axes = _axes()
    training, validation = (
        np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None]).reshape(-1, 2)
        for key in (term, f"val_{term}")
    )
    stretch = math.ceil(len(training) / _MOST_POINTS) or 1
    means = np.array([training[start : start + stretch].mean(axis=0) for start in range(0, len(training), stretch)])
    axes.plot(*means.reshape(-1, 2).T, color=_TRAINING, linewidth=1.4, marker="." * (len(means) == 1), label="training")
    if len(validation):
        axes.plot(*validation.T, color=_VALIDATION, label="validation", **_DOTTED)
    return _over_steps(axes)


def recall_curve(rows: Sequence[Mapping[str, Any]], start: float | None) -> bytes:
    """Plots the validation mean recall against the step, from that of the starting weights if it is known."""
    axes = _axes()
    points = [(row["step"], row["val_mean_recall"]) for row in rows if "val_mean_recall" in row]
    if start is not None:
        points.insert(0, (0, start))
        axes.axhline(start, color=_INK, linewidth=1, linestyle="--", label="starting weights")
    axes.plot(*np.array(points).T, color=_VALIDATION, label="validation", **_DOTTED)
    return _over_steps(axes)


def labels_curve(result: Mapping[str, Any]) -> bytes:
    """Plots the probe's accuracy against the labels for each class, with its intervals, and that of the start."""
    axes = _axes()
    names = [str(k) for k in LABELS if f"top1_{k}" in result] + ["all"]
    keys, places = [f"top1_{name}" for name in names], range(len(names))
    values, lows, highs = ([result.get(key + end, result[key]) for key in keys] for end in ("", "_low", "_high"))
    axes.plot(places, values, color=_TRAINING, label="trained", **_DOTTED)
    axes.fill_between(places, lows, highs, color=_TRAINING, alpha=0.15, linewidth=0)
    if "start_top1_all" in result:
        starts = [result[f"start_{key}"] for key in keys]
        axes.plot(places, starts, color=_INK, linewidth=1, linestyle="--", marker=".", label="starting weights")
    axes.set_xticks(places, [*names[:-1], f"all ({result['labels_a_class']:,.0f})"])
    axes.set(xlabel="labels for each class", ylabel="accuracy")
    return _svg(axes)


def information_curve(rows: Sequence[Mapping[str, Any]], key: str, unit: str) -> bytes:
    """Plots an estimate by epoch, with its interval as a band, and its ceiling where that is close enough to matter."""
    axes = _axes()
    epochs, values, lows, highs = (
        [row.get(name, row[key]) for row in rows] for name in ("epoch", key, f"{key}_low", f"{key}_high")
    )
    axes.plot(epochs, values, color=_TRAINING, **_DOTTED)
    axes.fill_between(epochs, lows, highs, color=_TRAINING, alpha=0.15, linewidth=0)
    if (ceiling := rows[-1].get(f"{key}_ceiling", math.inf)) < 2 * max(values):
        axes.axhline(ceiling, color=_VALIDATION, linewidth=1.2, linestyle="--", label="ceiling")
    axes.set(xlabel="epoch", ylabel=unit)
    return _svg(axes)


def sweep_plot(summary: Summary) -> bytes:
    """Plots a sweep over the epochs of a curve, or else over the grid's last key, or else as a dot for each variant."""
    means = summary.means
    over_epochs = len(means) > len(summary.final())
    # Users' names are not TeX, and a browser may have the glyphs that matplotlib's font lacks.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        # Made within this block, since an axis makes its label and its first tick at once.
        if not over_epochs and not means[0].point:
            axes = _axes(7, 0.9 + 0.35 * len(means))
            rows = range(len(means))
            axes.errorbar([m.value for m in means], rows, xerr=_margins(means), fmt="o", color=_TRAINING)
            axes.set_yticks(rows, [printable(mean.label[:60]) for mean in means])
            axes.set(ylim=(len(means) - 0.5, -0.5), xlabel=printable(summary.figure))
            return _svg(axes, grid="x")
        axes = _axes(7, 3.8)
        key = "epochs" if over_epochs else list(means[0].point)[-1]
        lines: dict[str, dict[str, Mean]] = {}
        for mean in sorted(means, key=lambda mean: mean.epochs * over_epochs):
            others = {name: value for name, value in mean.point.items() if name != key}
            lines.setdefault(label(mean.variant, others), {})[str(mean.point.get(key, mean.epochs))] = mean
        ticks = list(dict.fromkeys(tick for line in lines.values() for tick in line))
        drawn: list[Any] = [
            axes.errorbar(
                # Side by side, so that equal intervals do not hide each other.
                [ticks.index(tick) + 0.15 * (index - (len(lines) - 1) / 2) / len(lines) for tick in line],
                [mean.value for mean in line.values()],
                _margins(line.values()),
                marker="os^D"[index % 4],
                markersize=4,
                linewidth=1.4,
                color=COLOURS[index % len(COLOURS)],
            )
            for index, line in enumerate(lines.values())
        ]
        axes.set_xticks(range(len(ticks)), [printable(tick[:20]) for tick in ticks])
        axes.set(xlabel=printable(key), ylabel=printable(summary.figure))
        if len(lines) > 1:
            names = [printable(name[:60]) for name in lines]
            axes.figure.legend(drawn, names, loc="outside right center", frameon=False, labelcolor=_INK)
        return _svg(axes)


def _margins(means: Iterable[Mean]) -> list[float]:
    return [mean.margin or 0 for mean in means]


def _axes(width: float = 4.2, height: float = 2.7) -> Axes:
    with rc_context({"axes.labelcolor": _INK}):
        return Figure(figsize=(width, height), layout="constrained").add_subplot()


def _over_steps(axes: Axes) -> bytes:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


def _svg(axes: Axes, grid: Literal["x", "y"] = "y") -> bytes:
    if axes.get_legend_handles_labels()[1]:
        axes.legend(frameon=False, labelcolor=_INK)
    axes.tick_params(colors=_INK, length=0)
    axes.grid(axis=grid, color="#e4e7ec")
    axes.spines[:].set_visible(False)
    file = io.BytesIO()
    # With a fixed salt and no date, the same run gives the same bytes.
    with rc_context({"svg.hashsalt": "vtssl", "svg.fonttype": "none"}):
        cast(Figure, axes.figure).savefig(file, format="svg", transparent=True, metadata={"Date": None})
    return file.getvalue()
