"""Whether a representation has shrunk to a few directions, or to a point."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F


class Extent(NamedTuple):
    effective_rank: float
    """Roy and Vetterli's (2007), of the covariance. That of the rows would count faint noise as many directions."""
    spread: float
    """The variance of the rows at unit length: 0 if all point one way, 1 if they favour none."""
    width: int

    @classmethod
    def of(cls, z: Tensor) -> Self:
        z = z.double()
        variances = torch.linalg.svdvals(z - z.mean(dim=0)).square()
        rank = torch.special.entr(variances / variances.sum()).sum().exp().nan_to_num(0)
        return cls(rank.item(), F.normalize(z, dim=1).var(dim=0, correction=0).sum().item(), z.shape[1])

    @property
    def collapsed(self) -> bool:
        """Whether Z has collapsed. The rank alone would miss a point with faint noise, which has every direction."""
        return self.effective_rank < min(2, self.width / 2) or self.spread < 1e-3
