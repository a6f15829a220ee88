"""The processes of a launch, and how rows are shared among them. One process is the plain case of many."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vtssl.console import log
from vtssl.errors import Error

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    """This process's place in a launch, and the collectives that training and evaluation use."""

    rank: int = 0
    count: int = 1
    together: int = 1
    """Rows are shared out in groups of so many, such as the captions of one image."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def warn(self, message: str) -> None:
        """Logs once a warning that every process would give."""
        if self.is_main:
            log.warning(message)

    def share(self, rows: int) -> range:
        """This process's rows. Shares are in rank order and differ by one row, or one group, at most."""
        start, stop = (rows // self.together * rank // self.count for rank in (self.rank, self.rank + 1))
        return range(start * self.together, stop * self.together)

    def gather(self, mine: Tensor, rows: int) -> Tensor:
        """All `rows` rows, from each process's share. Gradients flow back to the process that owns a row."""
        return _Gather.apply(mine, self, rows) if self.count > 1 else mine

    def sum(self, values: Tensor) -> Tensor:
        """Sums a tensor over the processes, in place and with no gradient."""
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def collect(self, mine: T) -> list[T]:
        """Each process's value, in rank order."""
        every = [mine] * self.count
        if self.count > 1:
            dist.all_gather_object(every, mine)
        return every

    def broadcast(self, value: T, sender: int = 0) -> T:
        """The value that the `sender` has."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, src=sender)
        return values[0]

    def copy_from_main(self, values: Tensor) -> None:
        if self.count > 1:
            dist.broadcast(values, src=0)

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on the main process. Every process gets its result, or raises its error."""
        outcome: list[Any] = [None, None]
        failure = None
        if self.is_main:
            try:
                outcome[0] = action()
            except BaseException as error:
                # Only these two kinds are sure to survive pickling.
                shared = isinstance(error, Error | OSError)
                failure, outcome[1] = error, error if shared else Error(f"The main process failed: {error!r}")
        result, raised = self.broadcast(outcome)
        if raised is not None:
            raise failure or raised
        return result


ALONE = Processes()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: Tensor, processes: Processes, rows: int) -> Tensor:
        ctx.processes = processes
        sizes = [len(replace(processes, rank=rank).share(rows)) for rank in range(processes.count)]
        padded = mine.new_zeros(max(sizes), *mine.shape[1:])
        padded[: len(mine)] = mine
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Every process's loss depends on our rows, so their gradients add up before we take our part.
        total = ctx.processes.sum(gradient.clone(memory_format=torch.contiguous_format))
        share = ctx.processes.share(len(total))
        return total[share.start : share.stop], None, None


def has_launcher() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
