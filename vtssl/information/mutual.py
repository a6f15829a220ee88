"""Mutual information I(X;Y), estimated by a critic or by a classifier."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.errors import InputError
from vtssl.information.critics import METHODS, by_critic
from vtssl.information.estimate import Estimate, with_interval
from vtssl.information.fitting import BATCH, Perceptron, blocks, fit, isolated
from vtssl.information.rows import RowSplit, checked, class_numbers, is_labels, normal_scores


def mutual_information(x: Any, y: Any, estimator: str | None = None, *, seed: int = 0) -> Estimate:
    """Estimates the mutual information I(X;Y), from tensors or arrays with a row for each sample.

    `estimator` is `smile`, `infonce` or `classifier`. The default is `classifier` where y is labels, which is
    one string, boolean or often repeated integer a row, and `smile` otherwise. The last two are lower bounds.
    """
    if estimator not in (None, *METHODS, "classifier"):
        raise InputError(f"estimator is {estimator!r}, but must be {', '.join(METHODS)} or classifier.")
    x, y = checked(x=x, y=y)
    estimator = estimator or ("classifier" if is_labels(y) else "smile")
    if estimator == "classifier" and (y.ndim > 1 or y.dtype.kind == "f"):
        raise InputError("The classifier needs y to be labels: one integer, boolean or string a row.")
    with isolated(seed):
        parts = RowSplit.of(len(x))
        if estimator == "classifier":
            return _by_classifier(normal_scores(x), class_numbers(y), parts)
        return by_critic(normal_scores(x), normal_scores(y), parts, METHODS[estimator])


def _by_classifier(x: Tensor, labels: Tensor, parts: RowSplit) -> Estimate:
    """A lower bound, since I(X;Y) = H(Y) - H(Y|X) and any classifier's cross-entropy is at least H(Y|X)."""
    # Counted frequencies understate H(Y), which errs on the bound's side.
    surprise = -(labels.bincount() / len(labels)).log()
    prior = (labels[parts.fit].bincount(minlength=len(surprise)) + 1.0).log()
    network = Perceptron(x[parts.fit], len(surprise))

    def losses(rows: Tensor) -> Tensor:
        return F.cross_entropy(prior + network(x[rows]), labels[rows], reduction="none")

    fit(network, lambda rows: losses(rows).mean(), parts)
    gains = torch.cat([surprise[labels[rows]] - losses(rows) for rows in blocks(parts.score, BATCH)])
    ceiling = surprise[labels].mean().item()
    nats, low, high = (min(value, ceiling) for value in with_interval(gains.mean().item(), gains))
    return Estimate(nats, low, high, "lower", ceiling, nats >= 0.9 * ceiling, len(gains))
