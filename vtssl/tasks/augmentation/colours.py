"""Colour transforms of images (n, 3, h, w) in [0, 1]. Unlike torchvision's, each image has its own amount."""

import torch
from torch import Tensor
from torch.nn import functional as F

_BLUR_RADIUS = 6  # Three times the largest deviation.


def grey(x: Tensor) -> Tensor:
    return 0.2989 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def brightness(x: Tensor, amount: Tensor) -> Tensor:
    return x * (1 + amount)


def contrast(x: Tensor, amount: Tensor) -> Tensor:
    return x.lerp(grey(x).mean(dim=(2, 3), keepdim=True), -amount)


def saturation(x: Tensor, amount: Tensor) -> Tensor:
    return x.lerp(grey(x), -amount)


def hue(x: Tensor, turn: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=1)
    value = x.amax(dim=1, keepdim=True)
    chroma = value - x.amin(dim=1, keepdim=True)
    others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, others) / chroma.clamp(min=1e-12) + 6 * turn
    phases = (sixths + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)) % 6
    return value - chroma * torch.minimum(phases, 4 - phases).clamp(0, 1)


def blur(x: Tensor, deviation: Tensor) -> Tensor:
    steps = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=x.device)
    kernels = (-((steps / deviation) ** 2) / 2).softmax(dim=3).repeat_interleave(3, dim=0)
    planes = F.pad(x.flatten(0, 1)[None], [_BLUR_RADIUS] * 4, "reflect")
    for kernel in (kernels, kernels.mT):
        planes = F.conv2d(planes, kernel, groups=len(kernel))
    return planes.reshape(x.shape)


ADJUSTMENTS = (brightness, contrast, saturation, hue)
