"""Conditional entropy H(Z|Y), estimated from the error of predicting Z."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vtssl.errors import InputError
from vtssl.information.estimate import Estimate, with_interval
from vtssl.information.fitting import Perceptron, fit, isolated
from vtssl.information.rows import RowSplit, checked, is_labels, normal_scores

# A smaller share is rounding, and 0 would be minus infinity in nats.
_LEAST_SHARE = 1e-12
_CLEARLY_LESS = 0.8


@dataclass(frozen=True)
class _Share:
    unexplained: float
    """The share of z's variance that could not be predicted, from 0 to 1."""
    unexplained_low: float
    unexplained_high: float


@dataclass(frozen=True)
class ConditionalEntropy(Estimate, _Share):
    """An estimate of H(Z|Y). `nats` is for z scaled until the mean variance of its varying columns is 1."""


def conditional_entropy(z: Any, given: Any, *, seed: int = 0) -> ConditionalEntropy:
    """An upper bound on H(Z|Y): the entropy of a Gaussian around the best prediction of z from `given`.

    Neither figure falls when z shrinks evenly. `given` may be labels.
    """
    z, given = checked(z=z, given=given)
    if z.dtype.kind in "US":
        raise InputError("z must be numbers. For labels, H(Y|X) is mutual_information's ceiling less its nats.")
    with isolated(seed):
        z, parts = _at_fixed_scale(z), RowSplit.of(len(z))
        errors = _errors(z, given, parts).square().sum(dim=1)
        spreads = (z[parts.score] - z[parts.fit].mean(dim=0)).square().sum(dim=1)
    shares = (1.0, 1.0, 1.0)  # A constant z has nothing to explain, and gets no credit for that.
    if spreads.any():
        share = errors.sum() / spreads.sum()
        shares = with_interval(share.item(), (errors - share * spreads) / spreads.mean())
    share, low, high = (min(1.0, value) for value in shares)
    nats, least, most, ceiling = (
        z.shape[1] / 2 * math.log(2 * math.pi * math.e * max(value, _LEAST_SHARE)) for value in (share, low, high, 1)
    )
    return ConditionalEntropy(share, low, high, nats, least, most, "upper", ceiling, share > 0.9, len(errors))


def _at_fixed_scale(z: np.ndarray) -> Tensor:
    rows = torch.from_numpy(z.reshape(len(z), -1).astype(np.float64))
    rows = rows[:, (rows != rows[0]).any(dim=0)]
    if rows.numel():
        rows = rows / rows.abs().max()  # Or its squares could overflow.
        rows = rows - rows.mean(dim=0)
        rows = rows / rows.square().mean().sqrt()
    return rows.float()


def _errors(z: Tensor, given: np.ndarray, parts: RowSplit) -> Tensor:
    """The prediction errors on the scored rows. A ridge regression is fitted first, and a network to its residuals."""
    y = normal_scores(given)
    left = z - _ridge(z, y, parts)
    # Ranks flatten a heavy tail, which z may follow.
    if not is_labels(given) and (unranked := _at_fixed_scale(given)).numel():
        other = z - _ridge(z, unranked / unranked.std(dim=0).clamp(min=1e-20), parts)
        left = other if other[parts.stop].square().sum() < _CLEARLY_LESS * left[parts.stop].square().sum() else left
    if left.numel():
        network = Perceptron(y[parts.fit], z.shape[1])
        fit(network, lambda rows: (left[rows] - network(y[rows])).square().mean(), parts)
        return left[parts.score] - network(y[parts.score])
    return left[parts.score]


def _ridge(z: Tensor, y: Tensor, parts: RowSplit) -> Tensor:
    """The prediction for every row, at the penalty that suits the stopping rows."""
    y, mean = y - y[parts.fit].mean(dim=0), z[parts.fit].mean(dim=0)
    left, singular, right = torch.linalg.svd(y[parts.fit], full_matrices=False)
    rotated, target = y @ right.T, left.T @ (z[parts.fit] - mean)
    scale = singular.square().mean() + 1e-12
    gains = [singular / (singular.square() + scale * 10 ** (exponent / 2)) for exponent in range(-10, 13)]
    stopping, wanted = rotated[parts.stop], z[parts.stop] - mean
    best = min(gains, key=lambda gain: ((stopping * gain) @ target - wanted).square().sum().item())
    return mean + (rotated * best) @ target
