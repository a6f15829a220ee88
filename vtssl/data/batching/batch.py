"""Pairs of an input X and its signal S, and batches of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from vtssl.data.batching.samplers import Sample
from vtssl.data.feature_cache import Entry
from vtssl.data.images.views import ViewInputs

# Pixels or named tensors of tokens, with rows first. A cache's entries become features before the step,
# and sources become pixels.
Inputs = Tensor | dict[str, Tensor] | list[Entry] | ViewInputs


class Pair(NamedTuple):
    x: Any
    s: Any
    keys: tuple[int, ...]


class Batch(NamedTuple):
    """Pairs that agree in any column of `keys` are not each other's negatives."""

    x: Inputs
    s: Inputs
    keys: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        def apply(part: Any) -> Any:
            return {name: change(rows) for name, rows in part.items()} if isinstance(part, dict) else change(part)

        return Batch(*map(apply, self))

    def chunk(self, index: int, count: int) -> "Batch":
        rows = len(self.keys)
        return self.map(lambda tensor: tensor[rows * index // count : rows * (index + 1) // count])


class Collator(Protocol):
    """What a loader's worker does with a sampler's draws."""

    def make(self, sample: Sample) -> Pair: ...

    def collate(self, pairs: Sequence[Pair]) -> Batch: ...
