"""The frozen first part of a tower. Its output can be taken once, and the rest of the tower run from it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vtssl.network.towers.modes import evaluating

if TYPE_CHECKING:
    from vtssl.network.towers.base import Tower

# The key under which a batch's inputs hold the trunk's output.
STATES = "trunk"


class _Reached(Exception):
    """Ends a forward pass at the end of the trunk."""


class Trunk:
    """A tower's stem and its first `depth` blocks.

    Each library runs its blocks in a loop of its own, so the tower's own forward pass is used: it is stopped after the
    trunk, or the trunk's blocks are replaced by what they are known to return.
    """

    def __init__(self, tower: "Tower", depth: int) -> None:
        self._tower, self.depth = tower, depth
        self._blocks = tower.blocks.modules[:depth]
        self.modules = [module for module, own in tower.blocks.depths.items() if own <= depth]

    def weights(self) -> dict[str, Tensor]:
        own = {id(t) for m in self.modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))}
        return {name: t.detach() for name, t in self._tower.state_dict(keep_vars=True).items() if id(t) in own}

    def states(self, inputs: Any) -> Tensor:
        """The trunk's output, with a row for each input."""
        return self._tower.as_rows(_hidden(self._outputs(inputs)[-1]), inputs)

    def finish(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The tower's features, from `inputs[STATES]` and, for texts, their tokens."""
        *before, last = self._examples
        weight = next(self._tower.parameters())
        # A copy, since the next layer may work in place, and a micro-batch passes twice.
        states = self._tower.from_rows(inputs[STATES].to(weight, copy=True), inputs)
        with _returning(self._blocks, [*before, (states, *last[1:]) if isinstance(last, tuple) else states]):
            return self._tower(self._tower.stand_in(inputs))

    @cached_property
    def row_shape(self) -> torch.Size:
        with evaluating(self._tower):
            return self.states(self._tower.example()).shape[1:]

    @cached_property
    def is_separable(self) -> bool:
        """Whether the rest needs nothing from the trunk but its output. T5's blocks, for one, share a position bias."""
        tower = self._tower
        if not (self._blocks and tower.separable):
            return False
        with evaluating(tower), suppress(RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            inputs = tower.other_example()
            tokens = inputs if isinstance(inputs, Mapping) else {}
            whole, resumed = tower(inputs), self.finish({**tokens, STATES: self.states(inputs)})
            return whole.shape == resumed.shape and whole.allclose(resumed, rtol=1e-4, atol=1e-5)
        return False

    @cached_property
    def _examples(self) -> list[Any]:
        """What each block gives for the stand-in, so that the layers between blocks get shapes that they can take."""
        with evaluating(self._tower):
            return self._outputs(self._tower.stand_in(self._tower.example()))

    def _outputs(self, inputs: Any) -> list[Any]:
        outputs = []

        def keep(block: nn.Module, _: Any, output: Any) -> None:
            outputs.append(output)
            if block is self._blocks[-1]:
                raise _Reached

        with ExitStack() as hooks, suppress(_Reached):
            for block in self._blocks:
                hooks.enter_context(block.register_forward_hook(keep))
            self._tower(inputs)
        return outputs


def _hidden(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


@contextmanager
def _returning(blocks: list[nn.Module], outputs: list[Any]) -> Iterator[None]:
    for block, output in zip(blocks, outputs, strict=True):
        vars(block)["forward"] = partial(lambda given, *_, **__: given, output)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]
