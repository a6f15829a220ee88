"""What a checkpoint holds of the terms."""

from typing import Any

import torch
from torch import nn


class TermsState:
    """The terms' `state_dict`, and the buffers that it leaves out, such as the memory bank of a lightly loss."""

    def __init__(self, terms: nn.Module, device: torch.device) -> None:
        self._terms, self._device = terms, device

    def state_dict(self) -> dict[str, Any]:
        return dict(self._terms.named_buffers(remove_duplicate=False)) | self._terms.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for prefix, module in self._terms.named_modules(remove_duplicate=False):
            for name in module._non_persistent_buffers_set:
                # Older checkpoints lack these buffers.
                if (saved := state.pop(f"{prefix}.{name}", None)) is not None:
                    own = getattr(module, name)
                    # One that starts as None or empty gets its shape in the first step.
                    if own is not None and own.numel() and own.shape != saved.shape:
                        raise RuntimeError(f"{prefix}.{name} is {list(saved.shape)} there, {list(own.shape)} now.")
                    setattr(module, name, saved.to(self._device))
        self._terms.load_state_dict(state)
