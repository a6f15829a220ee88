"""The paper's network for Omniglot."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

NAME = "conv4"
PREPROCESSING = {"mean": [0.0], "std": [1.0], "interpolation": "bilinear", "ink": True}


class Conv4(nn.Module):
    """Four convolutions, the last `pools` of them with max pooling, then a linear layer; at unit length."""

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
