"""Fitting a linear probe, with its L2 penalty chosen on held-out training rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vtssl.console import Bar
from vtssl.errors import CannotScore
from vtssl.evaluation.logistic import Logistic
from vtssl.objectives.predictive import frequency_logits

PENALTIES = [10 ** (exponent / 2) for exponent in range(2, -13, -1)]

# Labels such as product numbers give a class for every few rows. A fit would then take the square of the rows.
MANY_CLASSES = 1000

_ROWS_AT_ONCE = 4096
# Comparing two penalties takes less exactness than the final fit.
_PATH_TOLERANCE = 1e-5


class FittedProbe(NamedTuple):
    mean: Tensor
    weights: Tensor
    biases: Tensor
    penalty: float

    def __call__(self, features: Tensor) -> Tensor:
        """The logits (rows, classes) of features."""
        return (features - self.mean) @ self.weights + self.biases


def fit_probe(
    features: Tensor, labels: Tensor, exclusive: bool, penalty: float | None, seed: int, show: bool = False
) -> FittedProbe:
    """Fits `labels`, which are booleans (rows, classes). With no `penalty`, a held-out fifth of the rows chooses it."""
    if not _varying(labels).any():
        raise CannotScore("All training examples have the same labels, so a probe has nothing to learn.")
    order = torch.randperm(len(features), generator=torch.Generator().manual_seed(seed))
    mean, basis = _principal_axes(features)
    x = features.new_ones(len(features), len(basis) + 1)
    for block, rows in zip(x.split(_ROWS_AT_ONCE), order.split(_ROWS_AT_ONCE), strict=True):
        block[:, :-1] = (features[rows] - mean) @ basis
    y = labels[order].to(x)
    weights = x.new_zeros(x.shape[1], y.shape[1])
    weights[-1] = frequency_logits(y.sum(dim=0), len(y), exclusive)
    if penalty is None:
        penalty = _choose_penalty(x, y, exclusive, weights, show)
    known = _varying(y)
    weights[:, known] = Logistic(x, y[:, known], exclusive).fit(penalty, weights[:, known])
    return FittedProbe(mean.cpu(), (basis @ weights[:-1]).cpu(), weights[-1].cpu(), penalty)


def _choose_penalty(x: Tensor, y: Tensor, exclusive: bool, weights: Tensor, show: bool) -> float:
    """Lowers the penalty until the held-out loss stops falling. Leaves the best fit in `weights`."""
    held = len(x) // 5
    known = _varying(y[held:])
    if not held or not known.any():
        raise CannotScore(f"{len(x)} labelled examples are too few to choose a penalty. Set --probe.penalty 0.1.")
    held_out, rest = (Logistic(x[rows], y[rows, known], exclusive) for rows in (slice(held), slice(held, None)))
    best_loss, best = math.inf, PENALTIES[0]
    with Bar("Choosing the penalty", len(PENALTIES), show=show) as bar:
        for penalty in PENALTIES:
            fitted = rest.fit(penalty, weights[:, known], _PATH_TOLERANCE)
            loss = held_out.loss(held_out.x @ fitted).sum().item()
            if loss >= best_loss:
                break
            best_loss, best, weights[:, known] = loss, penalty, fitted
            bar.advance(status=f"{penalty:.2g}")
    return best


def _principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """The features' mean, and their principal axes divided by one common standard deviation.

    A rotation leaves the penalty as it is, and makes the Hessian nearly diagonal, which speeds up the fit.
    """
    blocks = features.split(_ROWS_AT_ONCE)
    mean = torch.stack([block.sum(dim=0, dtype=torch.float64) for block in blocks]).sum(dim=0) / len(features)
    mean = mean.to(features.dtype)
    covariance = mean.new_zeros(len(mean), len(mean), dtype=torch.float64)
    for block in blocks:
        covariance += (block - mean).T @ (block - mean) / len(features)
    variances, axes = torch.linalg.eigh(covariance)
    return mean, (axes / (variances.mean().sqrt().item() or 1.0)).to(features.dtype)


def _varying(labels: Tensor) -> Tensor:
    """The classes that can be fitted. For one that no row has, or every row, the best bias is infinite."""
    return labels.any(dim=0) & ~labels.all(dim=0)
