"""The small network that every estimator is made of, and its early stopping."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vtssl.information.rows import RowSplit

BATCH = 256
_HIDDEN = 128
_LEARNING_RATE = 3e-3
_MOST_CHECKS = 200
_PATIENCE = 3
_SLOWINGS = 2
_MOST_STOPPING_ROWS = 8192


class Perceptron(nn.Module):
    """A linear map, plus a correction through two hidden layers that starts at 0."""

    def __init__(self, fitted_on: Tensor, outputs: int) -> None:
        super().__init__()
        rows, columns = fitted_on.shape
        self.linear = nn.Linear(columns, outputs)
        last = nn.Linear(_HIDDEN, outputs, bias=False)
        self.correction = nn.Sequential(
            nn.Linear(columns, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU(), last
        )
        nn.init.zeros_(last.weight)
        # Small, so that an unfitted network claims nothing; not 0, where a product of two has no gradient.
        nn.init.normal_(self.linear.weight, std=0.02 / math.sqrt(columns))
        nn.init.zeros_(self.linear.bias)
        # Adam moves each weight equally far, so without this a wide input would take far larger steps.
        self._gain = min(1.0, math.sqrt(32 / columns))
        # Noise on the input acts as a ridge penalty, which many columns and few rows need.
        self._noise = math.sqrt(fitted_on.square().mean() * columns / rows)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            x = x + self._noise * torch.randn_like(x)
        x = self._gain * x
        return self.linear(x) + self.correction(x)


def fit(module: nn.Module, loss: Callable[[Tensor], Tensor], parts: RowSplit) -> None:
    """Trains with early stopping, and leaves `module` at the weights with the lowest `loss` on the stopping rows."""

    @torch.no_grad()
    def stopping_loss() -> float:
        module.eval()
        return sum(loss(rows).item() for rows in blocks(parts.stop[:_MOST_STOPPING_ROWS], 2 * BATCH))

    optimizer = torch.optim.Adam(module.parameters(), _LEARNING_RATE, fused=True)
    batches = (rows for _ in itertools.count() for rows in blocks(parts.fit[torch.randperm(len(parts.fit))], BATCH))
    steps_between_checks = min(200, max(5, len(parts.fit) // BATCH))
    best_loss, best = stopping_loss(), copy.deepcopy(module.state_dict())
    waited = slowings = 0
    for _ in range(_MOST_CHECKS):
        module.train()
        for rows in itertools.islice(batches, steps_between_checks):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()
        waited += 1
        if (now := stopping_loss()) < best_loss:
            best_loss, best, waited = now, copy.deepcopy(module.state_dict()), 0
        if waited == _PATIENCE:
            if slowings == _SLOWINGS:
                break
            module.load_state_dict(best)
            optimizer.param_groups[0]["lr"] /= 4
            waited, slowings = 0, slowings + 1
    module.load_state_dict(best)
    module.requires_grad_(False)


def blocks(rows: Tensor, most: int) -> tuple[Tensor, ...]:
    """Splits rows into blocks of equal size, since a small last one would have few false pairs."""
    return rows.tensor_split(math.ceil(len(rows) / most))


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Runs a block independently of the caller's generator, gradient mode, dtype and autocast, and restores them."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with torch.autocast("cpu", enabled=False), torch.device("cpu"):
                yield
        finally:
            torch.set_default_dtype(dtype)
