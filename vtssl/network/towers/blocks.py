"""The blocks of any backbone, such as a transformer's layers, and how deep each of its other modules lies."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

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
