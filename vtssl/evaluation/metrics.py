"""Classification metrics, for logits (images, classes) and labels that are booleans of the same shape."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from sklearn import metrics

from vtssl.errors import CannotScore
from vtssl.evaluation import bootstrap
from vtssl.evaluation.context import Context, Labelled
from vtssl.objectives.predictive import frequency_logits
from vtssl.storage.runs import Result

CLASSIFICATION = {
    "top1": "Top-1 accuracy",
    "micro_roc_auc": "Micro ROC-AUC",
    "micro_roc_auc_thresholded": "Micro ROC-AUC, thresholded",
    "hamming_loss": "Hamming loss",
    "subset_accuracy": "Subset accuracy",
    "mean_average_precision": "Mean average precision",
}


def scorable(context: Context) -> Labelled:
    """The labelled validation set, unless all its labels are alike."""
    if context.labelled_val.labels.all() or not context.labelled_val.labels.any():
        raise CannotScore(f"The labels of {context.val.source} do not vary, so nothing can be scored on them.")
    return context.labelled_val


def score_logits(context: Context, logits: np.ndarray, train_labels: np.ndarray) -> Result:
    """The result of a classifier on the validation set. Its baseline predicts the training set's class frequencies."""
    truth, classes, exclusive = context.labelled_val.labels, context.classes, context.exclusive
    counts = torch.from_numpy(train_labels.sum(axis=0))
    guess = np.broadcast_to(frequency_logits(counts, len(train_labels), exclusive).numpy(), truth.shape)
    if exclusive:
        measure, statistics = single_label_metrics, {"top1": bootstrap.mean(best_is_right(truth, logits))}
    else:
        measure, wrong = multi_label_metrics, (logits > 0) != truth
        statistics = {
            "micro_roc_auc": bootstrap.micro_roc_auc(truth, logits),
            "hamming_loss": bootstrap.mean(wrong.mean(axis=1)),
            "subset_accuracy": bootstrap.mean(~wrong.any(axis=1)),
            "mean_average_precision": bootstrap.mean_average_precision(truth, logits),
        }
    precisions = average_precisions(truth, logits)
    return {
        **context.about(len(truth)),
        **measure(truth, logits),
        **bootstrap.intervals(statistics, context.labelled_groups),
        **{f"baseline_{name}": value for name, value in measure(truth, guess).items()},
        "classes": len(classes),
        "classes_without_positives": precisions.count(None),
        **{f"average_precision/{name}": value for name, value in zip(classes, precisions, strict=True)},
        **({"confusion": confusion(truth, logits, classes)} if exclusive else {}),
    }


def confusion(truth: np.ndarray, scores: np.ndarray, classes: Sequence[str]) -> dict[str, dict[str, int]]:
    """For each true class, how many of its examples got each class. Zeros are left out, as there may be millions."""
    counts: dict[str, dict[str, int]] = {}
    for (true, given), count in sorted(Counter(zip(truth.argmax(axis=1), scores.argmax(axis=1), strict=True)).items()):
        counts.setdefault(classes[true], {})[classes[given]] = count
    return counts


def best_is_right(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return truth[np.arange(len(truth)), scores.argmax(axis=1)]


def single_label_metrics(labels: np.ndarray, logits: np.ndarray) -> dict[str, float]:
    return {"top1": float(metrics.accuracy_score(labels.argmax(axis=1), logits.argmax(axis=1)))}


def multi_label_metrics(labels: np.ndarray, logits: np.ndarray) -> dict[str, float]:
    predicted = logits > 0
    return {
        "micro_roc_auc": float(metrics.roc_auc_score(labels.ravel(), logits.ravel())),
        # The paper's figure: it ranks predictions that are already 0 or 1.
        "micro_roc_auc_thresholded": float(metrics.roc_auc_score(labels.ravel(), predicted.ravel())),
        "hamming_loss": float(metrics.hamming_loss(labels, predicted)),
        "subset_accuracy": float(metrics.accuracy_score(labels, predicted)),
        "mean_average_precision": float(np.mean([p for p in average_precisions(labels, logits) if p is not None])),
    }


def average_precisions(labels: np.ndarray, logits: np.ndarray) -> list[float | None]:
    """The average precision of each class, or None for one that no image has, where it is undefined."""
    # scikit-learn's takes milliseconds for each class, and there may be thousands.
    precisions = bootstrap.average_precisions(labels, logits)(np.ones(len(labels)))
    return [None if np.isnan(precision) else precision for precision in precisions.tolist()]
