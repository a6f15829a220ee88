"""The frozen first part of a tower. Its output can be taken once, and the rest of the tower run from it."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.console import log
from vtssl.errors import first_line, is_out_of_memory
from vtssl.network.towers.modes import evaluating

# The key under which `Cached` holds what the frozen part gave.
STATES = "trunk"


class Cached(dict[str, Tensor]):
    """A batch that has passed the frozen part of its tower, with its tokens if the rest needs them."""

    def __init__(self, tensors: Mapping[str, Tensor], finish: Callable[[Any], Tensor] = itemgetter(STATES)) -> None:
        super().__init__(tensors)
        self._finish = finish

    def like(self, tensors: Mapping[str, Tensor]) -> Self:
        return type(self)(tensors, self._finish)

    def features(self) -> Tensor:
        return self._finish(self)


class _Reached(Exception):
    """Ends a forward pass at the end of the trunk."""


class Trunk:
    """A tower's stem and its first `depth` blocks.

    Each library runs its blocks in a loop of its own, so the tower's own forward pass is used: it is stopped after the
    trunk, or run on a shallow copy whose first blocks return what they are known to. The tower stays as it is.
    """

    def __init__(self, tower: Any, depth: int) -> None:
        self._tower, self.depth = tower, depth
        self._blocks = tower.blocks.modules[:depth]
        self.modules = [module for module, own in tower.blocks.depths.items() if own <= depth]
        self._above = {m for m in tower.modules() if m not in self._blocks and set(self._blocks) & set(m.modules())}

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
        outputs = [*before, (states, *last[1:]) if isinstance(last, tuple) else states]
        top = self._copy(self._tower, dict(zip(self._blocks, outputs, strict=True)))
        return top(self._tower.stand_in(inputs))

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
        try:
            with evaluating(tower):
                inputs = tower.other_example()
                tokens = inputs if isinstance(inputs, Mapping) else {}
                whole, resumed = tower(inputs), self.finish({**tokens, STATES: self.states(inputs)})
            if whole.shape == resumed.shape and whole.allclose(resumed, rtol=1e-4, atol=1e-5):
                return True
            why = "the rest of it then gives other features"
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
            why = first_line(error)
        log.info(f"The frozen blocks of {type(tower.backbone).__name__} run every time, and are not cached: {why}.")
        return False

    @cached_property
    def _examples(self) -> list[Any]:
        """What each block gives for the stand-in, so that the layers between blocks get shapes that they can take."""
        with evaluating(self._tower):
            return self._outputs(self._tower.stand_in(self._tower.example()))

    def _copy(self, module: Any, known: dict[nn.Module, Any]) -> Any:
        """Copies only the known blocks and the few modules above them. All else, and every weight, is shared."""
        if module not in known and module not in self._above:
            return module
        twin = copy.copy(module)
        if module in known:
            twin.forward = lambda *_, **__: known[module]
        else:
            vars(twin)["_modules"] = {name: self._copy(own, known) for name, own in vars(module)["_modules"].items()}
        return twin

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
