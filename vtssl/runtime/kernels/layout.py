"""How images, and the weights of convolutions, are laid out in memory."""

import torch

# On Apple's GPU, BatchNorm's backward pass fails or is silently wrong with channels last, in torch 2.11 and 2.12.
CONTIGUOUS_ON = ("mps",)


def image_layout(device: torch.device) -> torch.memory_format:
    return torch.contiguous_format if device.type in CONTIGUOUS_ON else torch.channels_last
