"""The head G, which both sides share."""

from collections.abc import Callable

from torch import nn

HEADS: dict[str, Callable[[int, int], nn.Module]] = {
    "identity": lambda width, dim: nn.Identity(),
    "linear": lambda width, dim: nn.Linear(width, dim, bias=False),
}
