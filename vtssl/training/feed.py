"""From the loader's batches to the step's: cached features filled in, and tensors on the device."""

import time
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from vtssl.config import Augment, Config
from vtssl.console import log
from vtssl.data.augment import NO_AUGMENTATION, Augmentation
from vtssl.data.loader import Loader
from vtssl.data.pairs import PAIRS, Batch
from vtssl.data.sampler import Sampler
from vtssl.distributed import Processes, cores_per_process
from vtssl.evaluation.cached import CachedTower
from vtssl.model import Model

Batches = Generator[tuple[Batch, int], None, None]

_FEWEST_CORES_FOR_A_WORKER = 5


class Feed:
    """`frozen` has the towers that do not train. Their features are cached, unless `augment` changes their input."""

    def __init__(
        self,
        sampler: Sampler,
        augment: Augment,
        model: Model,
        frozen: Mapping[str, CachedTower],
        config: Config,
        processes: Processes,
    ) -> None:
        self.sampler = sampler
        self.encoding_seconds = 0.0
        """What frozen towers took of the last batch's time, which was no wait for data."""
        self._device = model.device
        self._named: set[str] = set()
        augmented = augment != NO_AUGMENTATION
        cached = {modality: tower for modality, tower in frozen.items() if not (modality == "image" and augmented)}
        augmentation = Augmentation(augment, model.image_tower.resize, config.data.reduced_decoding and augmented)
        caches = {modality: tower.cache for modality, tower in cached.items()}
        pairs = PAIRS[config.data.pairs](augmentation, model.text_tower.tokenizer, config.seed, caches)
        self._cached: list[Any] = [cached.get(modality) for modality in pairs.modalities]
        self.workers = _workers(model.device) if config.data.workers is None else config.data.workers
        slots = processes.share(sampler.batch_size)
        self._loader = Loader(sampler, pairs, slots, config.seed, self.workers, pin=model.device.type == "cuda")

    def batches(self, steps: range) -> Batches:
        """Each with the number of its images that were replaced."""
        # A GPU's work is queued, so this copy runs while it still finishes the step before.
        copying = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        with closing(self._loader.batches(steps)) as loaded:
            for (*sides, keys), skipped in loaded:
                for message in set(skipped) - self._named:
                    self._named.add(message)
                    log.warning(f"{message} Another takes its place.")
                started = time.perf_counter()
                x, s = (tower(side) if tower else side for tower, side in zip(self._cached, sides, strict=True))
                self.encoding_seconds = time.perf_counter() - started
                yield Batch(*(self._to_device(part, copying) for part in (x, s, keys))), len(skipped)

    def _to_device(self, part: Any, copying: torch.cuda.Stream | None) -> Any:
        """Tokens stay on the host, where their tower packs them."""
        if not isinstance(part, Tensor):
            return part
        if copying is None:
            return part.to(self._device)
        with torch.cuda.stream(copying):
            part = part.to(self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(copying)
        part.record_stream(computing)
        return part


def _workers(device: torch.device) -> int:
    if device.type != "cpu":
        return min(12, cores_per_process())
    # The towers' threads wait for each other, so a worker that takes a core from one holds up all.
    return int(cores_per_process() >= _FEWEST_CORES_FOR_A_WORKER)
