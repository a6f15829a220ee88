"""BatchNorm's running statistics, which change in the forward pass and so need their own undoing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vtssl.runtime.distributed import Processes
from vtssl.training.module import TrainingModule


class BatchNormBuffers:
    """Remembers and restores the statistics, so that a skipped step or a second forward pass leaves no trace."""

    def __init__(self, module: TrainingModule) -> None:
        changing = [m for m in module.modules() if m.training and getattr(m, "track_running_stats", False)]
        self._buffers = [buffer for module in changing for buffer in module.buffers(recurse=False)]
        self._before = [buffer.clone() for buffer in self._buffers]
        self._zero = module.model.log_temperature.new_zeros(())

    def remember(self) -> None:
        if self._buffers:
            torch._foreach_copy_(self._before, self._buffers)

    def restore(self) -> None:
        if self._buffers:
            torch._foreach_copy_(self._buffers, self._before)

    @contextmanager
    def kept(self) -> Iterator[None]:
        now = [buffer.clone() for buffer in self._buffers]
        yield
        if self._buffers:
            torch._foreach_copy_(self._buffers, now)

    def largest(self) -> Tensor:
        """The largest statistic, since a variance can overflow while the loss stays finite."""
        floats = [buffer for buffer in self._buffers if buffer.is_floating_point()]
        return nn.utils.get_total_norm([self._zero, *floats], math.inf)

    def copy_from_main(self, processes: Processes) -> None:
        """Takes over the main process's statistics. On a CPU each process gathers its own."""
        for buffer in self._buffers:
            processes.copy_from_main(buffer)
