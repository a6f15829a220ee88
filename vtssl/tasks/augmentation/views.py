"""Random views of images, made a batch at a time on the device.

The loader draws each row's numbers, so a view does not depend on how the batch is split.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.runtime.devices import send
from vtssl.settings.sections import Augment, Views
from vtssl.tasks.augmentation.augment import crop

DRAWS = 20

# How many pixels are processed at once. That bounds the memory, and keeps a CPU's work in its cache.
_ON_CPU, _ON_GPU = 2**18, 2**25
_BLUR_RADIUS = 6  # Three times the largest deviation.


class ViewInputs(NamedTuple):
    """A batch of images (n, 3, source size, source size) as uint8, and the random numbers for their views."""

    pixels: Tensor
    draws: Tensor
    """(n, DRAWS), from 0 to 1. They stay on the host, which chooses rows by them without waiting for a GPU."""

    @classmethod
    def of(cls, rows: Iterable[tuple[Tensor, Tensor]]) -> Self:
        return cls(*map(torch.stack, zip(*rows, strict=True)))


class ViewAugmentation:
    """Crops, flips, rotates, recolours and blurs a batch, each image by its own random numbers."""

    def __init__(self, augment: Augment, views: Views, size: int) -> None:
        self.source_size = views.source_size or 2 * size
        self.is_random = augment.is_random or views != Views(views.source_size)
        self._augment, self._views, self._size = augment, views, size

    def __call__(self, sources: ViewInputs) -> Tensor:
        """The views, as uint8 (n, 3, size, size)."""
        rows = max(1, (_ON_CPU if sources.pixels.is_cpu else _ON_GPU) // self.source_size**2)
        blocks = zip(sources.pixels.split(rows), sources.draws.split(rows), strict=True)
        return torch.cat([self._make(pixels, draws) for pixels, draws in blocks])

    def _make(self, pixels: Tensor, draws: Tensor) -> Tensor:
        geometry, jitter, (greys, blurs, deviations) = draws[:, :8], draws[:, 8:17], draws[:, 17:].T
        x = self._jitter(self._warp(pixels.float() / 255, geometry), jitter)
        _change(x, greys < self._views.grey_share, lambda rows: grey(rows).expand_as(rows))
        _change(x, blurs < self._views.blur_share, blur, 0.1 + 1.9 * deviations)
        return (x * 255).round_().to(torch.uint8)

    def _warp(self, x: Tensor, draws: Tensor) -> Tensor:
        left, top, width, height = torch.tensor([crop(row, self._augment) for row in draws[:, :4].tolist()]).T
        mirror, turn, shift = draws[:, 4], 2 * draws[:, 5] - 1, 2 * draws[:, 6:] - 1
        across = width * torch.where((mirror < 0.5) & self._augment.flip, -1, 1)
        # From a place in the view to one in the source; both run from -1 to 1.
        centre = torch.stack([2 * left + width - 1, 2 * top + height - 1], dim=1) + 2 * self._views.shift * shift
        cropping = torch.cat([torch.stack([across, height], dim=1).diag_embed(), centre[..., None]], dim=2)
        angle = turn * math.radians(self._views.rotation)
        turning = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)
        # Several samples a pixel, or a reduced view would alias.
        samples = math.ceil(self.source_size / self._size)
        side = samples * self._size
        theta = send(turning @ cropping, x.device)
        grid = F.affine_grid(theta, [len(x), 3, side, side], align_corners=False)
        return F.avg_pool2d(_sampled(x, grid), samples)

    def _jitter(self, x: Tensor, draws: Tensor) -> Tensor:
        """Colour jitter in which each image has its own amounts, and its own order of the adjustments."""
        chosen, amounts, order = draws[:, 0] < self._views.jitter_share, 2 * draws[:, 1:5] - 1, draws[:, 5:].argsort(1)
        strengths = [*[self._augment.color_jitter] * 3, self._views.hue]
        for turn in order.T:
            for index, (adjust, strength) in enumerate(zip(ADJUSTMENTS, strengths, strict=True)):
                _change(x, chosen & (turn == index) & (strength > 0), adjust, strength * amounts[:, index])
        return x


def _sampled(x: Tensor, grid: Tensor) -> Tensor:
    """The pixels at the places of `grid`. A place beyond the border gets the nearest pixel."""
    if x.is_mps:  # Before torch 2.13, it has no border padding.
        last = 1 - 1 / x.shape[-1]
        return F.grid_sample(x, grid.clamp(-last, last), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def _change(x: Tensor, chosen: Tensor, change: Callable[..., Tensor], *amounts: Tensor) -> None:
    if chosen.any():
        rows = send(chosen.nonzero()[:, 0], x.device)
        own = (send(amount[chosen].view(-1, 1, 1, 1), x.device) for amount in amounts)
        x.index_copy_(0, rows, change(x.index_select(0, rows), *own).clamp(0, 1))


# These take images (n, 3, h, w) in [0, 1]. Unlike with torchvision's, each image has its own amount.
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
