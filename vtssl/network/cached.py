"""A tower, or its trunk, whose weights no longer change, and which therefore sees each input once."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vtssl.storage.features import Entry, FeatureCache
from vtssl.threads import batched
from vtssl.network.towers.base import Tower, at_once
from vtssl.network.towers.trunk import STATES, Trunk

if TYPE_CHECKING:
    from vtssl.network.model import Model

# Raise it when vtssl's decoding or pooling changes, or the layout of the file.
_CACHE_VERSION = 4
_LIBRARIES = ("pillow", "timm", "tokenizers", "torch", "transformers")


class CachedTower:
    """A frozen tower behind its feature cache. The features stop before the text map and G, which always train."""

    def __init__(
        self,
        model: Model,
        modality: str,
        folder: Path,
        gigabytes: float,
        precision: str = "fp32",
        most: int | None = None,
    ) -> None:
        """`most` limits how many inputs pass through the tower at once."""
        self._model = model
        self._modality = modality
        self.precision = precision
        self.at_once = min(at_once(modality, model.device), most or 2**31)
        self._tower = model.tower(modality)
        self.computed, self.seconds = 0, 0.0
        """How many inputs were not in the cache, and how long they took."""
        name = _fingerprint(self._tower, self._weights(), precision, model.device.type)
        self.cache = FeatureCache(folder / f"{modality}-{name}.sqlite", gigabytes)

    def __call__(self, entries: Sequence[Entry]) -> Any:
        """What `Tower.features` takes in the place of these inputs."""
        return self.cache.complete(entries, self._encode)

    def _encode(self, needs: list[Any]) -> list[Tensor]:
        started = time.perf_counter()
        with self._model.inferring(self.precision):
            rows = [row for batch in batched(needs, self.at_once) for row in self._vectors(self._collate(batch))]
        self.computed, self.seconds = self.computed + len(needs), self.seconds + time.perf_counter() - started
        return rows

    def _weights(self) -> Mapping[str, Tensor]:
        return self._tower.state_dict()

    def _vectors(self, inputs: Any) -> Iterable[Tensor]:
        return self._tower(inputs).float().cpu()

    def _collate(self, needs: list[Any]) -> Any:
        if self._modality == "text":
            return self._model.needed_text_tower().tokenizer(needs)
        return torch.from_numpy(np.stack(needs)).to(self._model.device)


class CachedImageTrunk(CachedTower):
    """The same for the frozen trunk of a tower whose last blocks train."""

    @property
    def _trunk(self) -> Trunk:
        assert self._tower.trunk is not None
        return self._tower.trunk

    def __call__(self, entries: Sequence[Entry]) -> dict[str, Tensor]:
        return {STATES: self.cache.complete(entries, self._encode).unflatten(1, self._trunk.row_shape)}

    def _weights(self) -> Mapping[str, Tensor]:
        # With its depth, since a trunk of all blocks can have the weights of the whole tower.
        return self._trunk.weights() | {STATES: torch.tensor([self._trunk.depth])}

    def _vectors(self, inputs: Any) -> Iterable[Tensor]:
        return self._trunk.states(inputs).float().flatten(1).cpu()


class CachedTextTrunk(CachedImageTrunk):
    """It stores the state of each token. Padding is left out, unless every text is padded to one length."""

    def __call__(self, entries: Sequence[Entry]) -> dict[str, Tensor]:
        tokens, width = self._collate([entry.needs for entry in entries]), self._trunk.row_shape[-1]
        rows = [torch.tensor(row).view(-1, width) for row in self.cache.rows(entries, self._encode)]
        return tokens | {STATES: pad_sequence(rows, batch_first=True)}

    def _vectors(self, inputs: Any) -> Iterable[Tensor]:
        states = self._trunk.states(inputs).float().cpu()
        if self._is_padded_alike:
            return states.flatten(1)
        return [row[:length].flatten() for row, length in zip(states, inputs["attention_mask"].sum(dim=1), strict=True)]

    @cached_property
    def _is_padded_alike(self) -> bool:
        return self._collate(["a"])["input_ids"].shape[1] == self._tower.other_example()["input_ids"].shape[1]


def cached_part(model: Model, modality: str, folder: Path, gigabytes: float, *options: Any) -> CachedTower | None:
    """All of a tower that is frozen, behind its cache, or None. The `options` are those of `CachedTower`."""
    tower = model.tower(modality)
    if tower.frozen:
        return CachedTower(model, modality, folder, gigabytes, *options)
    if gigabytes and tower.trunk and tower.trunk.is_separable:
        kind = CachedTextTrunk if modality == "text" else CachedImageTrunk
        return kind(model, modality, folder, gigabytes, *options)
    return None


def _fingerprint(tower: Tower, weights: Mapping[str, Tensor], *arithmetic: str) -> str:
    libraries = [version(name) for name in _LIBRARIES]
    digest = hashlib.sha256(ascii([_CACHE_VERSION, libraries, arithmetic, tower.identity()]).encode())
    for name, values in weights.items():
        digest.update(name.encode())
        digest.update(values.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]
