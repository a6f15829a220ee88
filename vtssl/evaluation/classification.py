"""Three ways from features to labels: the linear probe, the nearest neighbour, and the classes' names."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.evaluation import bootstrap
from vtssl.evaluation.metrics import average_precisions, multi_label_metrics, single_label_metrics
from vtssl.objectives.predictive import frequency_logits
from vtssl.seeds import stable_hash

_SCORES_AT_ONCE = 2**24


class Labelled(NamedTuple):
    z: Tensor
    labels: np.ndarray
    """Booleans (images, classes)."""


def labelled_share(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of `share` of the images, evenly from each class, and with at least one of each.

    An image with several labels counts under its rarest. A larger share holds a smaller one.
    """
    order = np.random.default_rng(stable_hash(seed, "label share")).permutation(len(labels))
    groups = rarest_labels(labels)[order]
    keep = np.zeros(len(labels), dtype=bool)
    for group in np.unique(groups):
        rows = order[groups == group]
        keep[rows[: max(1, round(share * len(rows)))]] = True
    return keep


def rarest_labels(labels: np.ndarray) -> np.ndarray:
    """A class for each image, or -1 where it has none."""
    by_rarity = labels.sum(axis=0).argsort(kind="stable")
    return np.where(labels.any(axis=1), by_rarity[labels[:, by_rarity].argmax(axis=1)], -1)


def score_logits(
    logits: np.ndarray, truth: np.ndarray, train_labels: np.ndarray, classes: list[str], exclusive: bool, seed: int
) -> dict[str, Any]:
    """Those of the probe, or of a fine-tuned model."""
    counts = torch.from_numpy(train_labels.sum(axis=0))
    guess = np.broadcast_to(frequency_logits(counts, len(train_labels), exclusive).numpy(), truth.shape)
    if exclusive:
        measure, statistics = single_label_metrics, {"top1": bootstrap.mean(_best_is_right(truth, logits))}
    else:
        wrong = (logits > 0) != truth
        measure, statistics = (
            multi_label_metrics,
            {
                "micro_roc_auc": bootstrap.micro_roc_auc(truth, logits),
                "hamming_loss": bootstrap.mean(wrong.mean(axis=1)),
                "subset_accuracy": bootstrap.mean(~wrong.any(axis=1)),
                "mean_average_precision": bootstrap.mean_average_precision(truth, logits),
            },
        )
    precisions = average_precisions(truth, logits)
    return {
        **measure(truth, logits),
        **bootstrap.intervals(statistics, len(truth), seed),
        **{f"baseline_{name}": value for name, value in measure(truth, guess).items()},
        "classes": len(classes),
        "classes_without_positives": precisions.count(None),
        **{f"average_precision/{name}": value for name, value in zip(classes, precisions, strict=True)},
    }


def score_neighbours(train: Labelled, val: Labelled, seed: int) -> dict[str, Any]:
    """An image is right if the nearest training image, by cosine, has one of its labels."""
    lengths = train.z.norm(dim=1).clamp(min=1e-12)
    blocks = val.z.split(max(1, _SCORES_AT_ONCE // len(lengths)))
    nearest = torch.cat([(block @ train.z.T / lengths).argmax(dim=1) for block in blocks]).numpy()
    right = bootstrap.mean((train.labels[nearest] & val.labels).any(axis=1))
    commonest = val.labels[:, train.labels.sum(axis=0).argmax()]
    return bootstrap.with_intervals({"top1": right}, len(nearest), seed) | {"baseline_top1": float(commonest.mean())}


def score_zero_shot(images: Labelled, prompts: Tensor, exclusive: bool, seed: int) -> dict[str, Any]:
    """For G(Z) of both. An image is right if the nearest class is one of its labels."""
    truth, scores = images.labels, (F.normalize(images.z) @ F.normalize(prompts).T).numpy()
    statistics = {"top1": bootstrap.mean(_best_is_right(truth, scores))}
    # No label was used, so the baseline is a guess at random.
    baselines = {"baseline_top1": float(truth.mean())}
    if not exclusive:
        statistics["mean_average_precision"] = bootstrap.mean_average_precision(truth, scores)
        baselines["baseline_mean_average_precision"] = float(truth[:, truth.any(axis=0)].mean())
    return bootstrap.with_intervals(statistics, len(truth), seed) | baselines | {"classes": len(prompts)}


def _best_is_right(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return truth[np.arange(len(truth)), scores.argmax(axis=1)]
