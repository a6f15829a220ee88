"""Penalised logistic regression for all classes at once, by Newton's method with conjugate gradients.

The objective is the loss summed over classes and averaged over rows, plus penalty/2 times the squared
weights. The last column of x is 1, and its weights, the biases, have no penalty.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.console import log

# What a further step may still gain, in nats a row, when the fit counts as converged.
TOLERANCE = 1e-7
_NEWTON_STEPS = 100
_CG_STEPS = 100
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Logistic:
    """A problem with targets `y` (rows, classes). `exclusive` classes share a softmax; others have a sigmoid each."""

    x: Tensor
    y: Tensor
    exclusive: bool

    def loss(self, logits: Tensor) -> Tensor:
        if self.exclusive:
            losses = -self.y * logits.log_softmax(dim=1)
        else:
            losses = F.binary_cross_entropy_with_logits(logits, self.y, reduction="none")
        return self._total(losses) / len(self.y)

    def fit(self, penalty: float, weights: Tensor, tolerance: float = TOLERANCE) -> Tensor:
        """The weights (columns of x, classes) at the minimum, searched from `weights`."""
        penalties = torch.full_like(weights[:, :1], penalty)
        penalties[-1] = 0
        for _ in range(_NEWTON_STEPS):
            weights, gain = self._newton_step(weights, penalties, tolerance)
            if gain <= tolerance:
                return weights
        log.warning(f"The probe has not converged at penalty {penalty:g}. A higher probe.penalty will.")
        return weights

    def _total(self, values: Tensor) -> Tensor:
        """Sums over the rows. Sigmoids are separate problems, so each class then keeps its own sum and step size."""
        sums = values.sum(dim=0, dtype=torch.float64)
        return sums.sum(dim=0, keepdim=True) if self.exclusive else sums

    def _newton_step(self, weights: Tensor, penalties: Tensor, tolerance: float) -> tuple[Tensor, float]:
        x, rows = self.x, len(self.x)
        logits = x @ weights
        p = logits.softmax(dim=1) if self.exclusive else logits.sigmoid()
        variances = p * (1 - p)

        def times_hessian(direction: Tensor) -> Tensor:
            change = x @ direction
            bent = p * (change - (p * change).sum(dim=1, keepdim=True)) if self.exclusive else variances * change
            return x.T @ bent / rows + penalties * direction

        gradient = x.T @ (p - self.y) / rows + penalties * weights
        blocks = zip(x.split(_ROWS_AT_ONCE), variances.split(_ROWS_AT_ONCE), strict=True)
        diagonal = penalties + 1e-12 + sum(block.square().T @ part for block, part in blocks) / rows
        direction = self._solve(times_hessian, -gradient, diagonal)
        slope = self._total(gradient * direction)

        def objective(size: Tensor) -> Tensor:
            moved = weights + size * direction
            return self.loss(logits + size * change) + self._total(penalties * moved.square()) / 2

        change = x @ direction
        size = torch.ones_like(slope, dtype=x.dtype)
        before = objective(0 * size)
        for _ in range(30):
            # The tolerance keeps rounding errors from refusing the last, tiny steps.
            enough = objective(size) <= before + 1e-4 * size * slope + tolerance
            if enough.all():
                break
            size = torch.where(enough, size, size / 2)
        return weights + size * direction, -slope.min().item() / 2

    def _solve(self, times_matrix: Callable[[Tensor], Tensor], target: Tensor, diagonal: Tensor) -> Tensor:
        """Conjugate gradients, until the residual is a fifth of what it was."""
        solution, residual = torch.zeros_like(target), target
        direction = residual / diagonal
        first = error = self._total(residual * direction)
        for _ in range(_CG_STEPS):
            bent = times_matrix(direction)
            size = _ratio(error, self._total(direction * bent)).to(target.dtype)
            solution, residual = solution + size * direction, residual - size * bent
            previous, error = error, self._total(residual.square() / diagonal)
            if error.sum() <= first.sum() / 25:
                break
            direction = residual / diagonal + _ratio(error, previous).to(target.dtype) * direction
        return solution


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return torch.where(below > 0, above / below, 0)
