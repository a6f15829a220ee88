"""Mutual information from a critic, which scores true pairs of rows above pairs that were shuffled."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.information.estimate import Bound, Estimate, with_interval
from vtssl.information.fitting import Perceptron, blocks, fit
from vtssl.information.rows import RowSplit

_WIDTH = 48
_MOST_COMPARED = 4096
# From this share of log n on, both estimators are off by a tenth or so on Gaussians.
_NEAR = 2 / 3


class _Side(nn.Module):
    """An embedding, and a score of the row alone. With its squares, the critic holds a Gaussian's exact ratio."""

    def __init__(self, fitted_on: Tensor) -> None:
        super().__init__()
        self.network = Perceptron(fitted_on, _WIDTH + 1)
        self.squares = nn.Parameter(torch.full((_WIDTH,), 0.5))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        embedding, alone = self.network(x).split([_WIDTH, 1], dim=1)
        return embedding, alone[:, 0] - embedding.square() @ self.squares


def _js_loss(scores: Tensor) -> Tensor:
    """The Jensen-Shannon loss, at whose minimum a score is the log of the density ratio."""
    rows, true = len(scores), scores.diagonal()
    return F.softplus(-true).mean() + (F.softplus(scores).sum() - F.softplus(true).sum()) / (rows * (rows - 1))


def _smile(scores: Tensor) -> tuple[Tensor, Tensor]:
    """SMILE (Song and Ermon, 2019): the Donsker-Varadhan estimate, with the ratios of false pairs clipped.

    They clip at e^5, which overshoots from 5 nats on. Among n^2 false pairs a clip at n is steady enough.
    """
    rows, true = len(scores), scores.diagonal()
    ratios = scores.clamp(-math.log(rows), math.log(rows)).exp_().fill_diagonal_(0)
    partition = ratios.sum() / (rows * (rows - 1))
    return true.mean() - partition.log(), true - (ratios.mean(dim=0) + ratios.mean(dim=1)) / partition


def _infonce_loss(scores: Tensor) -> Tensor:
    return -scores.log_softmax(dim=1).diagonal().mean()


def _infonce(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The InfoNCE bound (van den Oord et al., 2018): log n - L_CL."""
    chosen = scores.log_softmax(dim=1)
    true = chosen.diagonal()
    return true.mean() + math.log(len(scores)), true - chosen.exp().sum(dim=0)


class Method(NamedTuple):
    loss: Callable[[Tensor], Tensor]
    value: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From the scores of all pairs: the nats, and each row's influence on them, as a true and a false partner."""
    bound: Bound


METHODS = {"smile": Method(_js_loss, _smile, "neither"), "infonce": Method(_infonce_loss, _infonce, "lower")}


def by_critic(x: Tensor, y: Tensor, parts: RowSplit, method: Method) -> Estimate:
    sides = nn.ModuleList([_Side(x[parts.fit]), _Side(y[parts.fit])])

    def scores(rows: Tensor) -> Tensor:
        (left, left_alone), (right, right_alone) = sides[0](x[rows]), sides[1](y[rows])
        return torch.addmm(left_alone[:, None] + right_alone, left, right.T)

    fit(sides, lambda rows: method.loss(scores(rows)), parts)
    compared = blocks(parts.score, _MOST_COMPARED)
    values, influences = zip(*(method.value(scores(rows)) for rows in compared), strict=True)
    nats, low, high = with_interval(torch.stack(values).mean().item(), torch.cat(influences))
    ceiling = math.log(len(compared[0]))
    high = min(high, ceiling) if method.bound == "lower" else high
    return Estimate(nats, low, high, method.bound, ceiling, nats > _NEAR * ceiling, len(parts.score))
