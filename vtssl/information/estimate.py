"""What every estimator returns."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Bound = Literal["lower", "upper", "neither"]


@dataclass(frozen=True)
class Estimate:
    nats: float
    low: float
    high: float
    """A 95% interval for drawing other rows to score. It does not cover what the network failed to learn."""
    bound: Bound
    """Whether `nats` bounds the true value from below or above, up to the interval."""
    ceiling: float
    """The most that a bound can show on these rows. `smile` can pass it, but is then unreliable."""
    near_ceiling: bool
    scored_rows: int


def with_interval(value: float, influences: Tensor) -> tuple[float, float, float]:
    """A value of 0 or more and its 95% interval, from each row's influence on it."""
    margin = 1.96 * influences.std().item() / len(influences) ** 0.5
    return max(0.0, value), max(0.0, value - margin), max(0.0, value + margin)
