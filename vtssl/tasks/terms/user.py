"""`vtssl.Term`: a user's own loss function as a term."""

import math
from collections.abc import Callable
from functools import partial
from inspect import ismethod
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vtssl.errors import InputError, checks_arguments
from vtssl.settings.rules import Rule
from vtssl.tasks.terms.base import BaseTerm, Encoded, Share


class Term(BaseTerm):
    """A loss of your own, which `vtssl.pretrain` adds to its objective and logs.

    Args:
        loss: Gets two (n, d) tensors whose rows are pairs, and returns a scalar. If it is a module, a module's method
            or a `functools.partial` of one, its parameters train and are checkpointed.
        weight: Its weight in the sum of terms. With 0 it is only a metric.
        joint: Whether it sees the whole batch, from all micro-batches and processes. Otherwise it sees one
            micro-batch at a time, and must be a mean over rows that do not depend on each other.
        on: Whether it gets the two sides' projections, which are not normalised, or the towers' features.

    Raises:
        Error: `loss` is a class or not callable, or `weight` is not finite.

    Example:
        ```python
        vtssl.pretrain(config, terms={"mse": vtssl.Term(torch.nn.functional.mse_loss, weight=0.1)})
        ```
    """

    @checks_arguments
    def __init__(
        self,
        loss: Callable[[Tensor, Tensor], Tensor],
        weight: float = 1.0,
        joint: bool = False,
        on: Literal["projections", "features"] = "projections",
    ) -> None:
        if not callable(loss) or isinstance(loss, type):
            raise InputError(f"A Term's loss is {loss!r}, but must be a function, or an instance such as Loss().")
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise InputError(f"A Term's weight is {weight!r}, but must be a finite number.")
        Rule(choices=("projections", "features")).check("A Term's `on`", str(on))
        super().__init__(float(weight))
        self.loss: Any = loss
        # A ParameterList registers modules too.
        self.held = nn.ParameterList([] if isinstance(loss, nn.Module) else _held_by(loss))
        self.on: str = on
        self.joint = bool(joint)

    def describe(self) -> dict[str, Any]:
        """What a resumed run checks."""
        return {"loss": _name(self.loss), "weight": self.weight, "joint": self.joint, "on": self.on}

    def forward(self, encoded: Encoded) -> Tensor:
        rows = getattr(encoded, self.on)
        rows = rows if self.weight else rows.detach()
        return rows if self.joint else self._mean(rows) * len(rows)

    def total(self, rows: Tensor, share: Share) -> Tensor:
        # Every process computes the whole loss, and answers for an equal part of it.
        return self._mean(share.processes.gather(rows, share.rows)) * share.rows / share.processes.count

    def _mean(self, rows: Tensor) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.weight != 0):
            # Copies, so that a loss which changes its inputs in place cannot harm the other terms.
            value = self.loss(rows[:, 0].clone(), rows[:, 1].clone())
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"The loss {self.describe()['loss']} returned {found}. Return a scalar tensor: the mean.")
        return value.reshape(()).to(rows.dtype)


def _held_by(loss: object) -> list[nn.Module | nn.Parameter]:
    """The modules and parameters behind a partial or a method."""
    if isinstance(loss, partial):
        return [held for part in (loss.func, *loss.args, *loss.keywords.values()) for held in _held_by(part)]
    owner = loss.__self__ if ismethod(loss) else loss
    return [owner] if isinstance(owner, nn.Module | nn.Parameter) else []


def _name(loss: object) -> str:
    """A name that is the same in every process, which a repr with an address is not."""
    if isinstance(loss, partial):
        keywords = (f"{key}={_name(value)}" for key, value in sorted(loss.keywords.items()))
        return f"{_name(loss.func)}({', '.join([*map(_name, loss.args), *keywords])})"
    if ismethod(loss):
        return f"{_name(loss.__self__)}.{loss.__name__}"
    return repr(loss) if isinstance(loss, int | float | str) else getattr(loss, "__name__", type(loss).__name__)
