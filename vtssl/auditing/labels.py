"""Likely wrong labels, by linear discriminant analysis of the images' embeddings, out of fold."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from vtssl.auditing.samples import FOLDS, blocks, folds_of, principal_components, some

_WIDTH, _RIDGE = 128, 1.0
_FEWEST_EXAMPLES = 3
_MOST_TO_CALIBRATE = 1000
_TEMPERATURES = 2.0 ** np.arange(-2, 7, 0.5)
# A label is in doubt if another is so many times as likely, and likelier than not.
_ODDS = 10


class LabelVerdicts(NamedTuple):
    wrong: np.ndarray
    """For each image, the probability that it is of none of its classes. 0 if that cannot be judged."""
    likelier: np.ndarray
    """The class that fits it far better than its own, or -1."""


def judge_labels(images: np.ndarray, labels: csr_array, groups: np.ndarray) -> LabelVerdicts:
    """`labels` has a 1 for each class of each image. A class is judged only if other folds have a few of it."""
    x, folds = principal_components(images, _WIDTH), folds_of(groups)
    wrong, likelier = np.zeros(len(x)), np.full(len(x), -1)
    is_labelled = labels.sum(axis=1) > 0
    for fold in range(FOLDS):
        seen = np.flatnonzero((folds != fold) & is_labelled)
        known = np.flatnonzero(labels[seen].sum(axis=0) >= _FEWEST_EXAMPLES)
        if len(known) < 2:
            continue
        own = labels[:, known]
        weight, bias = discriminants(x[seen], own[seen], _RIDGE)
        judged = np.flatnonzero((folds == fold) & is_labelled & (own.sum(axis=1) == labels.sum(axis=1)))
        if not len(judged):
            continue
        sample = some(judged, _MOST_TO_CALIBRATE)
        temperature = _temperature(x[sample] @ weight + bias, own[sample].toarray())
        for rows in (judged[block] for block in blocks(len(judged), len(known))):
            chances = softmax((x[rows] @ weight + bias) / temperature, axis=1)
            right, best = (chances * own[rows].toarray()).sum(axis=1), chances.max(axis=1)
            wrong[rows] = 1 - right
            likelier[rows] = np.where((best > 0.5) & (best > _ODDS * right), known[chances.argmax(axis=1)], -1)
    return LabelVerdicts(wrong.clip(0, 1), likelier)


def discriminants(x: np.ndarray, labels: csr_array, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """The weights (width, classes) and the biases. `ridge` is a multiple of the mean variance within a class."""
    counts = labels.sum(axis=0)
    means = labels.T @ x / counts[:, None]
    within = (x.T * labels.sum(axis=1) @ x - means.T * counts @ means) / counts.sum()
    ridge *= max(np.trace(within) / len(within), 1e-9)
    weight = np.linalg.solve(within + ridge * np.eye(len(within)), means.T)
    return weight, np.log(counts) - (means.T * weight).sum(axis=0) / 2


def _temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Discriminant analysis is too sure of itself. This one number changes no image's order of classes."""

    def likelihood(temperature: float) -> float:
        right = (softmax(logits / temperature, axis=1) * labels).sum(axis=1)
        return np.log(0.95 * right + 0.05 / logits.shape[1]).sum()  # A few wrong labels should not flatten all.

    return max(_TEMPERATURES, key=likelihood)
