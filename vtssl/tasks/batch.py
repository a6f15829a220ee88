"""Pairs of an input X and its signal S, and batches of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vtssl.data.sampling.samplers import Sample
from vtssl.network.cached import CachedRows
from vtssl.network.towers.trunk import Cached
from vtssl.runtime.devices import send
from vtssl.tasks.augmentation.resized import ResizedImageCache
from vtssl.tasks.augmentation.views import ViewInputs

# Pixels, or named tensors of tokens or targets, with rows first. Before the step, the batch pipeline turns
# CachedRows into `Cached` and ViewInputs into pixels.
Inputs = Tensor | dict[str, Tensor] | CachedRows | ViewInputs


class Pair(NamedTuple):
    x: Any
    s: Any
    keys: tuple[int, ...] = ()


class Batch(NamedTuple):
    """Collated pairs. Two that agree in any column of `keys` are not each other's negatives.

    Where several pairs in a row have the same X, `x` holds it once, and so has fewer rows than `s` and `keys`.
    """

    x: Inputs
    s: Inputs
    keys: Tensor
    targets: dict[str, Any] = {}
    """What a decoder or a student predicts, where `s` is a tower's input. They stay where they were made."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        def apply(part: Any) -> Any:
            return _each(part, change) if isinstance(part, dict) else change(part)

        return Batch(*map(apply, self))

    @property
    def pairs_per_x(self) -> int:
        return len(self.keys) // len(next(iter(self.x.values())) if isinstance(self.x, dict) else self.x)

    def encode_signal(self, encode: Callable[[Any], Tensor]) -> Tensor:
        """`encode(s)`. Among several captions of an image some are often the same, and those are encoded once."""
        if self.pairs_per_x == 1 or not isinstance(self.s, dict) or "input_ids" not in self.s:
            return encode(self.s)
        texts = torch.cat([self.s[name] for name in ("input_ids", "attention_mask") if name in self.s], dim=1)
        _, first, text_of = map(torch.from_numpy, np.unique(texts.cpu(), True, True, axis=0))
        z = encode(_each(self.s, lambda rows: rows[first]))
        return z.index_select(0, send(text_of.flatten(), z.device))

    def chunk(self, index: int, count: int) -> "Batch":
        inputs = len(self.keys) // self.pairs_per_x
        start, stop = inputs * index // count, inputs * (index + 1) // count
        return self.map(lambda tensor: tensor[len(tensor) * start // inputs : len(tensor) * stop // inputs])


class Collator(ABC):
    """Turns samples into a batch, in a loader's worker. torch's generator is seeded anew for each sample."""

    resized: ResizedImageCache | None = None
    """If it has one, the pipeline fills it before training."""

    @abstractmethod
    def make(self, sample: Sample) -> Pair: ...

    @abstractmethod
    def collate(self, pairs: Sequence[Pair]) -> Batch: ...


def _each(tensors: dict[str, Tensor], change: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    changed = {name: change(rows) for name, rows in tensors.items()}
    return tensors.like(changed) if isinstance(tensors, Cached) else changed
