"""The log-sum-exp of a score matrix that is never held whole, forward or backward."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# A CPU wants a tile that stays in its cache; a GPU wants few, large kernels.
CPU_TILE = 1024
GPU_TILE = 8192


def logsumexp_of_scores(queries: Tensor, candidates: Tensor, offset: int, keys: Tensor | None) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of each row and of each column of `queries @ candidates.T`.

    Query i is paired with candidate `offset + i`. Other candidates that share a key with that one are
    left out; `keys` has a row for each candidate.
    """
    return _LogSumExp.apply(queries, candidates, offset, keys)


def _tiles(
    queries: Tensor, candidates: Tensor, offset: int, keys: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    size = CPU_TILE if queries.is_cpu else GPU_TILE
    for top in range(0, len(queries), size):
        for left in range(0, len(candidates), size):
            rows, columns = slice(top, top + size), slice(left, left + size)
            scores = queries[rows] @ candidates[columns].T
            if keys is not None:
                own = keys[offset + top : offset + top + len(scores)]
                left_out = (own[:, None] == keys[None, columns]).any(dim=2)
                left_out.diagonal(offset + top - left).fill_(False)
                # Not -inf: a column that is left out of a whole tile would give NaN.
                scores.masked_fill_(left_out, torch.finfo(scores.dtype).min)
            yield rows, columns, scores


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, candidates: Tensor, offset: int, keys: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        by_row = queries.new_full((len(queries),), -torch.inf)
        by_column = queries.new_full((len(candidates),), -torch.inf)
        with torch.autocast(queries.device.type, enabled=False):
            for rows, columns, scores in _tiles(queries, candidates, offset, keys):
                by_row[rows] = torch.logaddexp(by_row[rows], scores.logsumexp(dim=1))
                by_column[columns] = torch.logaddexp(by_column[columns], scores.logsumexp(dim=0))
        ctx.save_for_backward(queries, candidates, keys, by_row, by_column)
        ctx.offset = offset
        return by_row, by_column

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, row_gradient: Tensor, column_gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, candidates, keys, by_row, by_column = ctx.saved_tensors
        to_queries, to_candidates = torch.zeros_like(queries), torch.zeros_like(candidates)
        with torch.autocast(queries.device.type, enabled=False):
            for rows, columns, scores in _tiles(queries, candidates, ctx.offset, keys):
                # The derivative of a log-sum-exp is the softmax.
                to_scores = (scores - by_row[rows, None]).exp_().mul_(row_gradient[rows, None])
                to_scores.addcmul_(scores.sub_(by_column[columns]).exp_(), column_gradient[columns])
                to_queries[rows].addmm_(to_scores, candidates[columns])
                to_candidates[columns].addmm_(to_scores.T, queries[rows])
        return to_queries, to_candidates, None, None
