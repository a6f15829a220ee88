"""What every term provides. To add one, subclass `BaseTerm`, add it to `registry.TERMS`, and give it a weight."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vtssl.errors import InputError
from vtssl.network.model import Model
from vtssl.objectives.inputs import widen
from vtssl.runtime.distributed import Processes
from vtssl.runtime.kernels.precision import computing_in
from vtssl.tasks.batch import Batch


class Encoded:
    """A micro-batch on its way through the model. Each part is computed once, when a term first asks for it."""

    def __init__(self, model: Model, batch: Batch, sides: Sequence[str], precision: str) -> None:
        self.model, self.batch, self._sides = model, batch, sides
        self.autocast = computing_in(precision, model.device)

    @cached_property
    def _once(self) -> list[Tensor]:
        with self.autocast:
            # X last, so that its backward pass frees the image's activations before S's gradients take room.
            signal = [self.batch.encode_signal(partial(self.model.represent, side)) for side in self._sides[1:]]
            return [self.model.represent(self._sides[0], self.batch.x), *signal]

    @property
    def distinct_x(self) -> Tensor:
        """Z_X with a row for each input, where the others have one for each pair."""
        return widen(self._once[0])

    @cached_property
    def _towers(self) -> list[Tensor]:
        (x, *signal), repeats = self._once, self.batch.pairs_per_x
        return [widen(z) for z in (x.repeat_interleave(repeats, dim=0) if repeats > 1 else x, *signal)]

    @cached_property
    def features(self) -> Tensor:
        """Z_X and Z_S as (rows, 2, width), in float32 at least. Z_S is left out if no term `compares`."""
        if len({side.shape for side in self._towers}) > 1:
            raise InputError(
                "This model's image and text features differ in width, so a term cannot compare them. "
                'Set --objective.inverse_on projections, or give a Term on="projections".'
            )
        return torch.stack(self._towers, dim=1)

    @cached_property
    def projections(self) -> Tensor:
        """G(Z_X) and G(Z_S) as (rows, 2, dim)."""
        heads = [self.model.projection(side) for side in self._sides]
        if heads[0] is heads[-1]:
            # In one call, so that a BatchNorm in G sees both sides together.
            return heads[0](self.features.flatten(0, 1)).unflatten(0, self.features.shape[:2])
        return torch.stack([head(side) for head, side in zip(heads, self._towers, strict=True)], dim=1)

    @cached_property
    def logits(self) -> dict[str, Tensor]:
        """What the predictor of a tower that trains alone gives for each kind of target."""
        with self.autocast:
            return self.model.predictor(self.model.first_tower, self.batch.x, self.batch.s)


class Share(NamedTuple):
    """This process's part of a batch of `rows` pairs. `keys` are those of its own pairs."""

    rows: int
    keys: Tensor
    processes: Processes


class BaseTerm(nn.Module):
    """One term of the loss. Its parameters train and are checkpointed.

    A built-in term is constructed from its weight and the `objective` settings.
    """

    joint = False
    """Whether the term needs the whole batch at once. If not, it is a mean over rows or over targets."""
    compares = True
    """Whether it needs Z_S."""

    def __init__(self, weight: float, objective: Any = None) -> None:
        super().__init__()
        self.weight, self.objective = weight, objective

    def forward(self, encoded: Encoded) -> Tensor:
        """The sum of the term over a micro-batch. A joint term instead returns a row for each pair, for `total`."""
        raise NotImplementedError

    def total(self, rows: Tensor, share: Share) -> Tensor:
        """A joint term's sum over this process's share, from the rows of all of its micro-batches."""
        raise NotImplementedError

    def count(self, batch: Batch) -> Tensor | None:
        """How many items of this process's share the term is a mean over, if they are not its pairs."""
        return None

    def after_update(self, model: Model) -> None:
        """Brings parameters back into their range, after the optimiser's step."""
