"""Patch dropout (FLIP, Li et al., 2023): the blocks that train see a random share of an image's patches."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from vtssl.towers.image import ImageTower
from vtssl.towers.modes import evaluating


def drop_patches(tower: ImageTower, share: float) -> bool:
    """Returns whether the tower allows it. They are dropped after the trunk, whose output can thus still be cached."""
    blocks, depth = tower.blocks.modules, tower.trunk.depth if tower.trunk else 0
    if depth == len(blocks) or not _ignores_order(tower, blocks[depth]):
        return False

    def random_patches(tokens: Tensor, patches: int) -> Tensor:
        order = torch.rand(len(tokens), patches, device=tokens.device).argsort(dim=1)
        return order[:, : max(1, round(patches * (1 - share)))]

    dropping = _keeping(random_patches, tower.prefix_tokens)
    blocks[depth].register_forward_pre_hook(lambda block, args: dropping(block, args) if block.training else None)
    return True


def _ignores_order(tower: ImageTower, block: nn.Module) -> bool:
    """Whether the patches are a mere set from `block` on. Convolutions, windows and rotary positions need more."""

    def reversed_order(tokens: Tensor, patches: int) -> Tensor:
        return torch.arange(patches, device=tokens.device).flip(0).expand(len(tokens), -1)

    def all_but_one(tokens: Tensor, patches: int) -> Tensor:
        return reversed_order(tokens, patches)[:, 1:]

    with evaluating(tower), suppress(RuntimeError, ValueError, IndexError, AssertionError):
        whole = tower(pixels := tower.other_example())
        with block.register_forward_pre_hook(_keeping(all_but_one, tower.prefix_tokens)):
            tower(pixels)
        with block.register_forward_pre_hook(_keeping(reversed_order, tower.prefix_tokens)):
            return whole.allclose(tower(pixels), rtol=1e-3, atol=1e-4 * whole.abs().max().item())
    return False


def _keeping(choose: Callable[[Tensor, int], Tensor], prefix: int) -> Callable[[nn.Module, Any], Any]:
    """A hook that hands a block the tokens before the patches, and the patches that `choose` names."""

    def hook(_: nn.Module, args: Any) -> Any:
        tokens, *others = args
        patches = tokens[:, prefix:]
        kept = patches.take_along_dim(choose(tokens, patches.shape[1])[..., None], dim=1)
        return torch.cat([tokens[:, :prefix], kept], dim=1), *others

    return hook
