"""The frozen first part of a tower. Its output can be taken once, and the rest of the tower run from it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from vtssl.console import log
from vtssl.errors import first_line, is_out_of_memory
from vtssl.network.towers.modes import evaluating

# The key under which `Cached` holds what the frozen part gave.
STATES = "trunk"
_LISTS = (nn.ModuleList, nn.Sequential)


class Blocks(NamedTuple):
    """Depth 0 is the stem, depth i the i-th block with what leads up to it, and the last depth follows all blocks."""

    modules: list[nn.Module]
    """In the order in which they run."""
    depths: dict[nn.Module, int]

    @classmethod
    def of(cls, tower: nn.Module, backbone: nn.Module, run: Callable[[], Any]) -> Self:
        """Watches `run`, a forward pass, since the order in which modules are defined says nothing."""
        candidates, finished, started = set(_listed(backbone)), list[nn.Module](), dict[nn.Module, int]()

        def start(module: nn.Module, _: Any) -> None:
            started.setdefault(module, len(finished))

        def finish(module: nn.Module, *_: Any) -> None:
            if module not in finished:
                finished.append(module)

        with ExitStack() as hooks, torch.no_grad():
            for module in tower.modules():
                hooks.enter_context(module.register_forward_pre_hook(start))
            for module in candidates:
                hooks.enter_context(module.register_forward_hook(finish))
            run()
        depths: dict[nn.Module, int] = {}

        def place(module: nn.Module, depth: int) -> None:
            if module in finished:
                depths.update(dict.fromkeys(module.modules(), finished.index(module) + 1))
                return
            if module in started:
                depth = started[module] and started[module] + 1
            depths[module] = depth
            for child in module.children():
                place(child, depth)

        place(tower, 0)
        return cls(finished, depths)

    def weight_depths(self) -> dict[Tensor, int]:
        """A weight that two modules share counts for the earlier."""
        deepest_first = sorted(self.depths.items(), key=lambda item: -item[1])
        return {weight: depth for module, depth in deepest_first for weight in module.parameters(recurse=False)}


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists that are made of several layers. A stage is a list of blocks, not one."""
    is_bare_stage = _is_stage(module) and not any(isinstance(child, _LISTS) for child in module.children())
    for child in module.children():
        groups = type(child) in _LISTS or _is_stage(child)
        layers = sum(next(inner.parameters(recurse=False), None) is not None for inner in child.modules())
        if (isinstance(module, _LISTS) or is_bare_stage) and not groups and layers > 2:
            yield child
        else:
            yield from _listed(child)


def _is_stage(module: nn.Module) -> bool:
    return "Stage" in type(module).__name__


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
        """The trunk's output, with a row for each input. Those may have passed a shorter trunk already."""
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
    def sample(self) -> Cached:
        """The tower's `other_example` after this trunk, which spares each check of the rest a pass through it."""
        with evaluating(self._tower):
            inputs = self._tower.other_example()
            return Cached({**(inputs if isinstance(inputs, Mapping) else {}), STATES: self.states(inputs)}, self.finish)

    @property
    def row_shape(self) -> torch.Size:
        return self.sample[STATES].shape[1:]

    @cached_property
    def is_separable(self) -> bool:
        """Whether the rest needs nothing from the trunk but its output. T5's blocks, for one, share a position bias."""
        tower = self._tower
        if not (self._blocks and tower.separable):
            return False
        try:
            with evaluating(tower):
                whole, resumed = tower(tower.other_example()), self.sample.features()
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
            self._tower.features(inputs)
        return outputs


def _hidden(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
