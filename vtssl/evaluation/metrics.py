"""How well logits (images, classes) predict labels, which are booleans of the same shape."""

import numpy as np
from sklearn import metrics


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
    """For each class; None for one that no image has, where it is undefined."""
    return [
        float(metrics.average_precision_score(truth, scores)) if truth.any() else None
        for truth, scores in zip(labels.T, logits.T, strict=True)
    ]
