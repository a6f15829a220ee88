"""A tower whose weights no longer change, and which therefore sees each input once."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from vtssl.data.feature_cache import Entry, FeatureCache
from vtssl.threads import batched
from vtssl.towers.base import AT_ONCE, Tower

if TYPE_CHECKING:
    from vtssl.model import Model

# Raise it when vtssl's decoding or pooling changes, or the layout of the file.
_CACHE_VERSION = 1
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
        self._precision = precision
        self._at_once = min(AT_ONCE[modality], most or 2**31)
        name = _fingerprint(model.tower(modality), precision, model.device.type)
        self.cache = FeatureCache(folder / f"{modality}-{name}.sqlite", gigabytes)

    def __call__(self, entries: Sequence[Entry]) -> Tensor:
        return self.cache.complete(entries, self._encode)

    def _encode(self, needs: list[Any]) -> Tensor:
        tower = self._model.tower(self._modality)
        with self._model.inferring(self._precision):
            return torch.cat([tower(self._collate(batch)).float() for batch in batched(needs, self._at_once)]).cpu()

    def _collate(self, needs: list[Any]) -> Any:
        if self._modality == "text":
            return self._model.needed_text_tower().tokenizer(needs)
        return torch.from_numpy(np.stack(needs)).to(self._model.device)


def _fingerprint(tower: Tower, *arithmetic: str) -> str:
    libraries = [version(name) for name in _LIBRARIES]
    digest = hashlib.sha256(ascii([_CACHE_VERSION, libraries, arithmetic, tower.identity()]).encode())
    for name, weights in tower.state_dict().items():
        digest.update(name.encode())
        digest.update(weights.cpu().contiguous().numpy())
    return digest.hexdigest()[:32]
