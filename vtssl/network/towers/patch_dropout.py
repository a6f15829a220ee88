"""Patch dropout (FLIP, Li et al., 2023): the blocks that train see a random share of an image's patches."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.modes import evaluating
from vtssl.runtime.devices import send
from vtssl.seeds import stable_hash


class PatchDropout:
    """Patches are dropped after the trunk, whose output can thus still be cached.

    An image's choice follows from its step and its place in the whole batch, so it is the same for any split of that.
    """

    def __init__(self, share: float, seed: int) -> None:
        self._share, self._seed, self._prefix = share, seed, 0
        self._hook: RemovableHandle | None = None
        self.step, self.first_row = 0, 0
        """Where the next images that pass through the tower belong."""

    def attach(self, tower: ImageTower) -> bool:
        """Returns whether the tower allows it."""
        blocks, depth = tower.blocks.modules, tower.trunk.depth if tower.trunk else 0
        self._prefix = tower.prefix_tokens
        if allowed := depth < len(blocks) and self._ignores_order(tower, blocks[depth]):
            self._hook = blocks[depth].register_forward_pre_hook(self._drop)
        return allowed

    def detach(self) -> None:
        if self._hook:
            self._hook.remove()

    @torch.compiler.disable
    def _drop(self, block: nn.Module, args: Any) -> Any:
        if not block.training:
            return None
        images, patches = len(args[0]), args[0].shape[1] - self._prefix
        seeds = (stable_hash(self._seed, "patches", self.step, self.first_row + row) for row in range(images))
        order = torch.stack([torch.randperm(patches, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        return self._keeping(order[:, : max(1, round(patches * (1 - self._share)))], args)

    def _keeping(self, patches: Tensor, args: Any) -> Any:
        """A block's arguments, with only these patches of each image, and the tokens before them."""
        tokens, *others = args
        rows = send(patches, tokens.device)[..., None].expand(-1, -1, tokens.shape[2])
        return torch.cat([tokens[:, : self._prefix], tokens[:, self._prefix :].gather(1, rows)], dim=1), *others

    def _ignores_order(self, tower: ImageTower, block: nn.Module) -> bool:
        """Whether the patches are a mere set from `block` on. Convolutions, windows and rotary positions need more."""

        def reversed_without(count: int) -> Tensor:
            def hook(_: nn.Module, args: Any) -> Any:
                order = torch.arange(count, args[0].shape[1] - self._prefix).flip(0)
                return self._keeping(order.expand(len(args[0]), -1), args)

            with block.register_forward_pre_hook(hook):
                return tower.features(inputs)

        inputs = tower.trunk.sample if tower.trunk and tower.trunk.is_separable else tower.other_example()
        with evaluating(tower), suppress(RuntimeError, ValueError, IndexError, AssertionError):
            reversed_without(1)  # Raises if the rest depends on their number.
            whole = tower.features(inputs)
            return whole.allclose(reversed_without(0), rtol=1e-3, atol=1e-4 * whole.abs().max().item())
        return False
