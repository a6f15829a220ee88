"""Curves from metrics.jsonl."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MOST_POINTS = 120
_INK, _TRAINING, _VALIDATION = "#5c6470", "#1f5fbf", "#d1620a"


def loss_curve(rows: Sequence[Mapping[str, Any]], term: str) -> bytes:
    """An SVG. A long run is drawn as the means of stretches of steps."""
    figure = Figure(figsize=(4.2, 2.7), layout="constrained")
    axes = figure.subplots()
    training, validation = (
        np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None]).reshape(-1, 2)
        for key in (term, f"val_{term}")
    )
    stretch = math.ceil(len(training) / _MOST_POINTS) or 1
    means = np.array([training[start : start + stretch].mean(axis=0) for start in range(0, len(training), stretch)])
    axes.plot(*means.reshape(-1, 2).T, color=_TRAINING, linewidth=1.4, marker="." * (len(means) == 1), label="training")
    if len(validation):
        axes.plot(*validation.T, color=_VALIDATION, linewidth=1.4, marker="o", markersize=3.5, label="validation")
    axes.legend(frameon=False, labelcolor=_INK)
    axes.set_xlabel("step", color=_INK)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.tick_params(colors=_INK, length=0)
    axes.grid(axis="y", color="#e4e7ec")
    axes.spines[:].set_visible(False)
    file = io.BytesIO()
    # With a fixed salt and no date, the same run gives the same bytes.
    with rc_context({"svg.hashsalt": "vtssl"}):
        figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
    return file.getvalue()
