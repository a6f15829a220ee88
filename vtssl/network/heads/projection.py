"""The projection head G, which maps features to the space in which the two sides are compared."""

from collections import OrderedDict
from collections.abc import Callable

from torch import nn


def _mlp(width: int, dim: int) -> nn.Module:
    hidden, out = nn.Linear(width, width, bias=False), nn.Linear(width, dim, bias=False)
    return nn.Sequential(OrderedDict(hidden=hidden, norm=nn.BatchNorm1d(width), relu=nn.ReLU(), out=out))


HEADS: dict[str, Callable[[int, int], nn.Module]] = {
    "identity": lambda width, dim: nn.Identity(),
    "linear": lambda width, dim: nn.Linear(width, dim, bias=False),
    "mlp": _mlp,
}


def published_head(width: int, dim: int, projection: dict[str, bool] | None) -> nn.Module:
    """One side's projection in a CLIP or a SigLIP. Some have none, such as SigLIP's image side."""
    return nn.Identity() if projection is None else nn.Linear(width, dim, bias=projection["bias"])
