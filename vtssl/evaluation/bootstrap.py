"""Bootstrap 95% intervals, from resampling the groups of validation images with replacement.

A statistic takes how often each image was drawn. The ranking ones sort once, where scikit-learn's would
sort for every draw. The draws depend on the groups alone, so two models that are scored on the same images
get the same ones, and the difference between them has a paired interval.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from vtssl.data.records import Records

RESAMPLES = 500

Statistic = Callable[[np.ndarray], float]


def groups_of(records: Records) -> np.ndarray:
    """A number for each record, which is equal for those that are drawn together. Copies alone make no groups."""
    groups = records.first_in_group()
    return np.arange(len(records)) if np.array_equal(groups, records.first_copies()) else groups


def suffixed(key: str, suffix: str) -> str:
    """The key of something about a figure. For one of a part of the data, such as top1/verbs, it is top1_low/verbs."""
    name, slash, part = key.partition("/")
    return f"{name}_{suffix}{slash}{part}"


def intervals(statistics: Mapping[str, Statistic], groups: np.ndarray | int, most: float = 1) -> dict[str, Any]:
    """Each statistic's `<name>_resamples`, and its interval within 0 and `most`, as `<name>_low` and `_high`.

    `groups` has each image's group. For independent examples it is their number.
    """
    distinct, group_of = np.unique(_listed(groups), return_inverse=True)
    rng, count, images = np.random.default_rng(0), len(distinct), len(group_of)
    draws = (np.bincount(rng.integers(count, size=count), minlength=count)[group_of] for _ in range(RESAMPLES))
    # A draw with no positive at all has no ranking figure.
    with np.errstate(invalid="ignore", divide="ignore"):
        values = np.array([[statistic(counts) for statistic in statistics.values()] for counts in draws])
    low, middle, high = np.nanpercentile(values, [2.5, 50, 97.5], axis=0)
    # Centred on the figure itself: repeated images push up the average precision of rare classes.
    shift = [statistic(np.ones(images)) for statistic in statistics.values()] - middle
    ends = {"low": (low + shift).clip(0, most), "high": (high + shift).clip(0, most)}
    # Where every draw agrees, as when all of five images are right, the bootstrap knows nothing.
    varying = [(column, name) for column, name in enumerate(statistics) if low[column] < high[column]]
    resamples = {suffixed(name, "resamples"): column for name, column in zip(statistics, values.T, strict=True)}
    return {suffixed(name, end): float(ends[end][column]) for column, name in varying for end in ends} | resamples


def difference(
    result: Mapping[str, Any], other: Mapping[str, Any], key: str
) -> tuple[float, float | None, float | None]:
    """How much higher a figure is in `result` than in `other`, and the paired interval of that if there is one."""
    gap, drawn = result[key] - other[key], suffixed(key, "resamples")
    # A single group is all of every draw, so any difference would look certain.
    if drawn not in result or drawn not in other or result.get("groups") == 1:
        return gap, None, None
    low, middle, high = np.nanpercentile(result[drawn] - other[drawn], [2.5, 50, 97.5]).tolist()
    # Resamples are stored to 7 places, and an interval that ends at 0 must not exclude it by a rounding error.
    low, high = (0.0 if abs(end) < 1e-6 else end for end in (gap + low - middle, gap + high - middle))
    return gap, low, high


def with_intervals(statistics: Mapping[str, Statistic], groups: np.ndarray | int, most: float = 1) -> dict[str, Any]:
    once = np.ones(len(_listed(groups)))
    return {name: float(statistic(once)) for name, statistic in statistics.items()} | intervals(
        statistics, groups, most
    )


def _listed(groups: np.ndarray | int) -> np.ndarray:
    return groups if isinstance(groups, np.ndarray) else np.arange(groups)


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


def average_precisions(labels: np.ndarray, logits: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Gives the average precision of each class from how often each image was drawn. It is NaN with no positive."""
    class_of, positives = np.nonzero(labels.T)
    order = np.lexsort((-logits[positives, class_of], class_of))
    positives, bounds = positives[order], class_of.searchsorted(np.arange(labels.shape[1] + 1))
    # An image counts from the first positive of a class that it ties with or beats. Most beat none.
    firsts, images = [], []
    for scores, start, stop in zip(-logits.T, bounds, bounds[1:], strict=False):
        first = scores[positives[start:stop]].searchsorted(scores)
        images.append(np.flatnonzero(first < stop - start).astype(np.int32))
        firsts.append((start + first[images[-1]]).astype(np.int32))
    where = np.concatenate(firsts), np.concatenate(images)
    right = labels[where[1], class_of[where[0]]].astype(np.float32)
    shape = len(positives), len(labels)
    passing = [csr_array((weights, where), shape) for weights in (right, np.ones_like(right))]

    def precisions(counts: np.ndarray) -> np.ndarray:
        totals = (np.concatenate([[0], (matrix @ counts.astype(np.float32)).cumsum(dtype=float)]) for matrix in passing)
        hits, found = (total[1:] - total[bounds[class_of]] for total in totals)
        drawn, classes = counts[positives], labels.shape[1]
        with np.errstate(invalid="ignore"):
            return np.bincount(class_of, drawn * hits / found.clip(1), classes) / np.bincount(class_of, drawn, classes)

    return precisions


def mean_average_precision(labels: np.ndarray, logits: np.ndarray) -> Statistic:
    of_classes = average_precisions(labels, logits)

    def statistic(counts: np.ndarray) -> float:
        known = np.isfinite(precisions := of_classes(counts))
        return precisions[known].sum() / known.sum()

    return statistic
