"""Running a model or a tower for its output alone, in the middle of training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients. Afterwards each module has its own mode again."""
    modes = {module: module.training for module in root.modules()}
    root.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
