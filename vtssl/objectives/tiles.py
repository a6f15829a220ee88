"""Sums over the scores `queries @ candidates.T`, which are never held whole, forward or backward.

Query i is paired with candidate `offset + i`. Other candidates that share a key with that one are left
out; `keys` has a row for each candidate.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

# A CPU wants a tile that stays in its cache; a GPU wants few, large kernels.
CPU_TILE = 1024
GPU_TILE = 8192


def logsumexp_of_scores(
    queries: Tensor, candidates: Tensor, offset: int, keys: Tensor | None, with_pair: bool
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of each row and each column of the score matrix, computed a tile at a time."""
    return _LogSumExp.apply(queries, candidates, keys, offset, with_pair)


def softplus_of_negatives(queries: Tensor, candidates: Tensor, offset: int, keys: Tensor | None, mean: bool) -> Tensor:
    """The sum, or the `mean`, of the softplus of each query's scores with its negatives. It is 0 if there are none."""
    return _Softplus.apply(queries, candidates, keys, offset, mean)


def _tiles(
    queries: Tensor, candidates: Tensor, keys: Tensor | None, offset: int, with_pair: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    size = CPU_TILE if queries.is_cpu else GPU_TILE
    # Not -inf: a column that is left out of a whole tile would give NaN.
    lowest = torch.finfo(queries.dtype).min
    for top in range(0, len(queries), size):
        for left in range(0, len(candidates), size):
            rows, columns = slice(top, top + size), slice(left, left + size)
            scores = queries[rows] @ candidates[columns].T
            if keys is not None:
                own = keys[offset + top : offset + top + len(scores)]
                left_out = (own[:, None] == keys[None, columns]).any(dim=2)
                left_out.diagonal(offset + top - left).fill_(False)
                scores.masked_fill_(left_out, lowest)
            if not with_pair:
                scores.diagonal(offset + top - left).fill_(lowest)
            yield rows, columns, scores


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, candidates: Tensor, keys: Tensor | None, *place: Any) -> tuple[Tensor, ...]:
        by_row = queries.new_full((len(queries),), -torch.inf)
        by_column = queries.new_full((len(candidates),), -torch.inf)
        with torch.autocast(queries.device.type, enabled=False):
            for rows, columns, scores in _tiles(queries, candidates, keys, *place):
                by_row[rows] = torch.logaddexp(by_row[rows], scores.logsumexp(dim=1))
                by_column[columns] = torch.logaddexp(by_column[columns], scores.logsumexp(dim=0))
        ctx.save_for_backward(queries, candidates, keys, by_row, by_column)
        ctx.place = place
        return by_row, by_column

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, row_gradient: Tensor, column_gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, candidates, keys, by_row, by_column = ctx.saved_tensors

        def softmaxes(rows: slice, columns: slice, scores: Tensor) -> Tensor:
            to_scores = (scores - by_row[rows, None]).exp_().mul_(row_gradient[rows, None])
            return to_scores.addcmul_(scores.sub_(by_column[columns]).exp_(), column_gradient[columns])

        return *_pass_back(softmaxes, queries, candidates, keys, *ctx.place), None, None, None


class _Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, candidates: Tensor, keys: Tensor | None, offset: int, mean: bool) -> Tensor:
        totals, counts = queries.new_zeros(len(queries)), queries.new_zeros(len(queries))
        with torch.autocast(queries.device.type, enabled=False):
            for rows, _, scores in _tiles(queries, candidates, keys, offset, with_pair=False):
                totals[rows] += F.softplus(scores).sum(dim=1)
                if mean:
                    counts[rows] += (scores != torch.finfo(scores.dtype).min).sum(dim=1)
        ctx.save_for_backward(queries, candidates, keys, counts.clamp_(min=1))
        ctx.offset = offset
        return totals / counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, candidates, keys, counts = ctx.saved_tensors

        def sigmoids(rows: slice, _: slice, scores: Tensor) -> Tensor:
            return scores.sigmoid_().mul_((gradient[rows] / counts[rows])[:, None])

        return *_pass_back(sigmoids, queries, candidates, keys, ctx.offset, False), None, None, None


def _pass_back(
    derivative: Callable[[slice, slice, Tensor], Tensor], queries: Tensor, candidates: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    """The gradients of the queries and the candidates, from that of each tile of scores."""
    to_queries, to_candidates = torch.zeros_like(queries), torch.zeros_like(candidates)
    with torch.autocast(queries.device.type, enabled=False):
        for rows, columns, scores in _tiles(queries, candidates, *rest):
            to_scores = derivative(rows, columns, scores)
            to_queries[rows].addmm_(to_scores, candidates[columns])
            to_candidates[columns].addmm_(to_scores.T, queries[rows])
    return to_queries, to_candidates
