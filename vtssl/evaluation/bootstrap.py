"""Bootstrap 95% intervals, from resampling the validation images with replacement.

A statistic takes how often each image was drawn. The ranking ones sort once, where scikit-learn's would
sort for every draw. The draws depend on the number of images alone, so two models that are scored on the same images
get the same ones, and the difference between them has a paired interval.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

RESAMPLES = 500

Statistic = Callable[[np.ndarray], float]


def intervals(statistics: Mapping[str, Statistic], images: int, most: float = 1) -> dict[str, Any]:
    """Each statistic's `<name>_resamples`, and its interval within 0 and `most`, as `<name>_low` and `_high`."""
    rng = np.random.default_rng(0)
    draws = (np.bincount(rng.integers(images, size=images), minlength=images) for _ in range(RESAMPLES))
    # A draw with no positive at all has no ranking figure.
    with np.errstate(invalid="ignore", divide="ignore"):
        values = np.array([[statistic(counts) for statistic in statistics.values()] for counts in draws])
    low, middle, high = np.nanpercentile(values, [2.5, 50, 97.5], axis=0)
    # Centred on the figure itself: repeated images push up the average precision of rare classes.
    shift = [statistic(np.ones(images)) for statistic in statistics.values()] - middle
    ends = {"low": (low + shift).clip(0, most), "high": (high + shift).clip(0, most)}
    # Where every draw agrees, as when all of five images are right, the bootstrap knows nothing.
    varying = [(column, name) for column, name in enumerate(statistics) if low[column] < high[column]]
    resamples = {f"{name}_resamples": column for name, column in zip(statistics, values.T, strict=True)}
    return {f"{name}_{end}": float(ends[end][column]) for column, name in varying for end in ends} | resamples


def difference(
    result: Mapping[str, Any], other: Mapping[str, Any], key: str
) -> tuple[float, float | None, float | None]:
    """How much higher a figure is in `result` than in `other`, and the paired interval of that if there is one."""
    name, slash, group = key.partition("/")
    gap, drawn = result[key] - other[key], f"{name}_resamples{slash}{group}"
    if drawn not in result or drawn not in other:
        return gap, None, None
    low, middle, high = np.nanpercentile(result[drawn] - other[drawn], [2.5, 50, 97.5]).tolist()
    return gap, gap + low - middle, gap + high - middle


def with_intervals(statistics: Mapping[str, Statistic], images: int, most: float = 1) -> dict[str, Any]:
    figures = {name: float(statistic(np.ones(images))) for name, statistic in statistics.items()}
    return figures | intervals(statistics, images, most)


def mean(values: np.ndarray, image_of: np.ndarray | slice = slice(None)) -> Statistic:
    """The mean as a statistic. Values that belong to one image, as its captions' do, are resampled together."""
    return lambda counts: counts[image_of] @ values.astype(float) / counts[image_of].sum()


def micro_roc_auc(labels: np.ndarray, logits: np.ndarray) -> Statistic:
    order = logits[~labels].argsort()
    negatives, negative_images = logits[~labels][order], np.nonzero(~labels)[0][order]
    below, up_to = (negatives.searchsorted(logits[labels], side) for side in ("left", "right"))
    positive_images = np.nonzero(labels)[0]

    def statistic(counts: np.ndarray) -> float:
        passed = np.concatenate([[0], counts[negative_images].cumsum()])
        return mean((passed[below] + passed[up_to]) / 2 / passed[-1], positive_images)(counts)

    return statistic


def mean_average_precision(labels: np.ndarray, logits: np.ndarray) -> Statistic:
    classes = []
    for truth, scores in zip(labels.T, -logits.T, strict=True):
        order = scores.argsort()
        positives = order[truth[order]]
        # Tied images are all counted at the last of them.
        last = [scores[among].searchsorted(scores[positives], "right") - 1 for among in (positives, order)]
        classes.append((order, positives, *last))

    def statistic(counts: np.ndarray) -> float:
        precisions = [
            drawn @ (drawn.cumsum()[among_positives] / counts[order].cumsum()[among_all].clip(1)) / drawn.sum()
            for order, positives, among_positives, among_all in classes
            if (drawn := counts[positives]).any()
        ]
        return np.sum(precisions) / len(precisions)

    return statistic
