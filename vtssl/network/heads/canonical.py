"""Canonical correlation analysis (CCA): the linear maps under which two sets of features agree most."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Moments:
    """The sums from which the means and covariances of paired rows follow. Their size does not grow with the rows."""

    def __init__(self, x_width: int, s_width: int) -> None:
        self._x_width, size = x_width, x_width + s_width + 1
        self._sums = torch.zeros(size, size, dtype=torch.float64)

    def add(self, x: Tensor, s: Tensor) -> None:
        rows = torch.cat([x, s, x.new_ones(len(x), 1)], dim=1).cpu().double()
        self._sums.addmm_(rows.T, rows)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        whole = copy.copy(parts[0])
        whole._sums = torch.stack([part._sums for part in parts]).sum(dim=0)
        return whole

    def combine(self, total: Callable[[Tensor], Tensor]) -> None:
        """Joins the sums of several processes."""
        self._sums = total(self._sums)

    def read(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The means of x and s, and the covariances of x, of x with s, and of s."""
        means, cut = self._sums[-1, :-1] / self._sums[-1, -1], self._x_width
        both = self._sums[:-1, :-1] / self._sums[-1, -1] - means.outer(means)
        return means[:cut], means[cut:], both[:cut, :cut], both[:cut, cut:], both[cut:, cut:]


class Directions(NamedTuple):
    """Rows of `x` and `s` that go together, the most correlated first. Each has unit variance under the ridge."""

    x: Tensor
    s: Tensor
    correlations: Tensor
    x_inverse: Tensor
    """The columns that lead back from these coordinates to x: `x @ x_inverse` is the identity."""


class Canonical:
    """Every direction of x is orthogonal to the mean of x, so that a head with no bias centres x too."""

    def __init__(self, moments: Moments) -> None:
        self.x_mean, self.s_mean, xx, xs, ss = moments.read()
        along = torch.nn.functional.normalize(self.x_mean, dim=0)
        self._away = away = torch.eye(len(along), dtype=along.dtype) - along.outer(along)
        self._x, self._s = torch.linalg.eigh(away @ xx @ away), torch.linalg.eigh(ss)
        self._cross = self._x.eigenvectors.T @ away @ xs @ self._s.eigenvectors

    def directions(self, ridge: float, most: int) -> Directions:
        """`ridge` is added to each side's variances as a multiple of their mean."""
        x_scale, s_scale = self._whitening(ridge)
        left, correlations, right = torch.linalg.svd(x_scale[:, None] * self._cross * s_scale, full_matrices=False)
        left, right, x_axes = left[:, :most].T, right[:most], self._x.eigenvectors.T
        s = right * s_scale @ self._s.eigenvectors.T
        return Directions(left * x_scale @ x_axes, s, correlations[:most], (left / x_scale @ x_axes).T)

    def regression(self, ridge: float, prior: float) -> Tensor:
        """The matrix M for which x @ M @ (s - s_mean) is the score of all canonical directions together.

        The two sides must be aligned already: `prior` adds the identity to their cross-covariance, in the ridge's unit.
        """
        (x_variances, x_axes), (s_variances, s_axes), (x_scale, s_scale) = self._x, self._s, self._whitening(ridge)
        unit = (x_variances.mean() * s_variances.mean()).clamp(min=0).sqrt()
        cross = self._cross + prior * unit * x_axes.T @ self._away @ s_axes
        return x_axes * x_scale.square() @ cross * s_scale.square() @ s_axes.T

    def _whitening(self, ridge: float) -> list[Tensor]:
        sides = self._x.eigenvalues, self._s.eigenvalues
        return [(variances.clamp(min=0) + ridge * variances.mean().clamp(min=1e-12)).rsqrt() for variances in sides]
