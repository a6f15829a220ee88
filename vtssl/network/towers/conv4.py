"""The paper's network for Omniglot."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from vtssl.errors import InputError
from vtssl.network.towers.base import without_nulls
from vtssl.network.towers.hub import explained
from vtssl.network.towers.image import ImageTower
from vtssl.settings.config import Config

_PREPROCESSING = {"mean": [0.0], "std": [1.0], "interpolation": "bilinear", "ink": True}


class Conv4Tower(ImageTower):
    @classmethod
    def recognises(cls, config: Config) -> bool:
        return config.image.name == "conv4"

    @classmethod
    def stored_as(cls, description: dict[str, Any], folder: Path) -> bool:
        return description["architecture"] == "conv4"

    @classmethod
    def build(cls, config: Config, captions: Iterable[str] = ()) -> Self:
        if config.image.pretrained or config.image.small_stem:
            raise InputError("conv4 has no weights and no stem. Set image.pretrained and image.small_stem to false.")
        about = {"architecture": "conv4", "options": without_nulls(config.image.options), "small_stem": False}
        with explained("image.name", "conv4", "Check image.options and data.image_size."):
            tower = cls.restore(about | {"size": config.data.image_size} | _PREPROCESSING, Path())
        return tower._at(config.data.image_size, config.image.pooling, {}, "conv4")

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        return cls(Conv4(description["size"], **description["options"]), description)


class Conv4(nn.Module):
    """Four convolutions, the last `pools` of them with max pooling, and a linear layer. The output has length 1."""

    def __init__(self, size: int, channels: int | list[int] = 128, features: int = 1024, pools: int = 3) -> None:
        super().__init__()
        widths = [1, *([channels] * 4 if isinstance(channels, int) else channels)]
        if len(widths) != 5 or not 0 <= pools <= 4 or size < 2**pools:
            raise ValueError(f"it takes four channel counts, up to four pools, and {2**pools} pixels or more")
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(widths[index], widths[index + 1], 3, padding=1, bias=False),
                nn.BatchNorm2d(widths[index + 1]),
                # Before the ReLU, which gives the same and leaves it a quarter of the work.
                nn.MaxPool2d(2) if index >= 4 - pools else nn.Identity(),
                nn.ReLU(inplace=True),
            )
            for index in range(4)
        )
        self.linear = nn.Linear(widths[-1] * (size >> pools) ** 2, features)
        self._checkpointing = False

    def set_grad_checkpointing(self) -> None:
        self._checkpointing = True

    def forward(self, x: Any) -> Tensor:
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self._checkpointing else block(x)
        return F.normalize(self.linear(x.flatten(1)).to(self.linear.weight.dtype), dim=1)
