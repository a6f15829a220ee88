"""L_CL, the contrastive term: it keeps what the input and its signal share."""

from torch import Tensor

from vtssl.distributed import ALONE, Processes
from vtssl.objectives.inputs import check_pairs, widen
from vtssl.objectives.tiles import logsumexp_of_scores


def cpc(zx: Tensor, zs: Tensor, temperature: float | Tensor = 0.1, symmetric: bool = True) -> Tensor:
    """Eq. 1: the cross-entropy of picking zs[i] for zx[i] among all rows of zs.

    Both have shape (n, d). A score is their inner product over `temperature`; rows are not normalised.
    `symmetric` averages this with picking zx[i] for zs[i]. log(n) - cpc bounds I(Z_X; S) from below.
    Memory grows with n, not with its square.
    """
    check_pairs(zx, zs)
    return cpc_sum(widen(zx) / temperature, widen(zs), len(zx), symmetric) / len(zx)


def cpc_sum(
    zx: Tensor,
    zs: Tensor,
    rows: int,
    symmetric: bool,
    keys: Tensor | None = None,
    processes: Processes = ALONE,
) -> Tensor:
    """Eq. 1 at temperature 1, summed over this process's share of a batch of `rows` pairs.

    Two pairs that agree in any column of `keys` (n, k) are not each other's negatives.
    """
    share = processes.share(rows)
    all_keys = None if keys is None else processes.gather(keys, rows)
    by_row, by_column = logsumexp_of_scores(zx, processes.gather(zs, rows), share.start, all_keys)
    true_scores = (zx * zs).sum(dim=1)
    picking_s = (by_row - true_scores).sum()
    if not symmetric:
        return picking_s
    # Each process has seen only its own part of every column.
    parts = processes.gather(by_column[None], processes.count)
    picking_x = (parts[:, share.start : share.stop].logsumexp(dim=0) - true_scores).sum()
    return (picking_s + picking_x) / 2
