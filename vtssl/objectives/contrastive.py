"""L_CL, the contrastive term: it keeps what the input and its signal share. Memory grows with n, not its square."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.objectives.inputs import check_pairs, widen
from vtssl.objectives.tiles import logsumexp_of_scores, softplus_of_negatives
from vtssl.runtime.distributed import ALONE, Processes


def cpc(
    zx: Tensor, zs: Tensor, temperature: float | Tensor = 0.1, symmetric: bool = True, both_views: bool = False
) -> Tensor:
    """Eq. 1, also known as InfoNCE: the cross-entropy of picking zs[i] for zx[i] among all rows of zs.

    Both have shape (n, d), and rows are not normalised. It equals this, but never holds the (n, n) scores:

        scores = zx @ zs.T / temperature
        loss = cross_entropy(scores, arange(n))

    `symmetric` averages that with the same for scores.T. `both_views` adds the other rows of a row's own side to its
    choices, which with `symmetric` is NT-Xent. log(n) - cpc is a lower bound on I(Z_X; S).
    """
    return cpc_sum(*_scaled(zx, zs, temperature), Negatives(len(zx), symmetric, both_views)) / len(zx)


def js(zx: Tensor, zs: Tensor, temperature: float | Tensor = 0.1, both_views: bool = False) -> Tensor:
    """The Jensen-Shannon form: the mean softplus(-score) of true pairs, plus the mean softplus(score) of the others.

    The arguments are those of `cpc`.
    """
    return js_sum(*_scaled(zx, zs, temperature), Negatives(len(zx), True, both_views)) / len(zx)


class Negatives(NamedTuple):
    """Describes the negatives of a process's share of a batch of `rows` pairs."""

    rows: int
    symmetric: bool
    both_views: bool = False
    keys: Tensor | None = None
    """(share, k). Two pairs that agree in any column are not each other's negatives."""
    processes: Processes = ALONE

    def gather(self, mine: Tensor) -> Tensor:
        return self.processes.gather(mine, self.rows)

    def place(self) -> tuple[int, Tensor | None]:
        """Where the share starts, and the whole batch's keys."""
        return self.processes.share(self.rows).start, None if self.keys is None else self.gather(self.keys)


def cpc_sum(zx: Tensor, zs: Tensor, negatives: Negatives) -> Tensor:
    """Eq. 1 at temperature 1, summed over this process's share."""
    (start, keys), all_s, processes = negatives.place(), negatives.gather(zs), negatives.processes
    # A cross-entropy is the log-sum-exp of a row's scores, less the score of its true pair.
    x_to_s, by_column = logsumexp_of_scores(zx, all_s, start, keys, with_pair=True)
    totals = [x_to_s]
    if negatives.symmetric:
        # Each process has seen only its own part of every column.
        parts = replace(processes, together=1).gather(by_column[None], processes.count)
        totals.append(parts[:, start : start + len(zx)].logsumexp(dim=0))
    if negatives.both_views:
        sides = [(zx, negatives.gather(zx)), (zs, all_s)]
        own_sides = (logsumexp_of_scores(z, whole, start, keys, with_pair=False)[0] for z, whole in sides)
        totals = [torch.logaddexp(total, own_side) for total, own_side in zip(totals, own_sides, strict=False)]
    return (torch.stack(totals).mean(dim=0) - (zx * zs).sum(dim=1)).sum()


def js_sum(zx: Tensor, zs: Tensor, negatives: Negatives) -> Tensor:
    """The Jensen-Shannon form at temperature 1, summed over this process's share."""
    place, all_x, all_s = negatives.place(), negatives.gather(zx), negatives.gather(zs)
    against = [(zx, all_s), (zs, all_x)] if negatives.symmetric else [(zx, all_s)]
    if negatives.both_views:
        against += [(zx, all_x), (zs, all_s)] if negatives.symmetric else [(zx, all_x)]
    others = torch.stack([softplus_of_negatives(z, whole, *place, mean=True) for z, whole in against]).mean(dim=0)
    return (F.softplus(-(zx * zs).sum(dim=1)) + others).sum()


def sigmoid_sum(zx: Tensor, zs: Tensor, negatives: Negatives) -> Tensor:
    """SigLIP's loss (Zhai et al., 2023) at temperature 1, summed over this process's share.

    Each score is a binary classification of its own: -log sigmoid(score) for a true pair, and of -score for the others.
    """
    others = softplus_of_negatives(zx, negatives.gather(zs), *negatives.place(), mean=False)
    return (F.softplus(-(zx * zs).sum(dim=1)) + others).sum()


BOUNDS = {"cpc": cpc_sum, "js": js_sum, "sigmoid": sigmoid_sum}


def _scaled(zx: Tensor, zs: Tensor, temperature: float | Tensor) -> tuple[Tensor, Tensor]:
    check_pairs(zx, zs)
    root = temperature.sqrt() if isinstance(temperature, Tensor) else math.sqrt(temperature)
    return widen(zx) / root, widen(zs) / root
