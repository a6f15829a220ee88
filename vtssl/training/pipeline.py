"""From the loader's batches to the step's: cached features filled in, views made, and tensors on the device."""

import time
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vtssl.console import log
from vtssl.data.batching.batch import Batch, Collator
from vtssl.data.batching.loader import Loader
from vtssl.data.batching.pairs import CaptionCollator, ViewCollator
from vtssl.data.batching.samplers import Sampler
from vtssl.data.images.augment import NO_AUGMENTATION, Augmentation
from vtssl.data.images.resized import ResizedImageCache
from vtssl.data.images.views import ViewAugmentation, ViewInputs
from vtssl.distributed import Processes, cores_per_process
from vtssl.features.cached_tower import CachedTower
from vtssl.model import Model
from vtssl.settings.config import Config
from vtssl.tasks import PAIRS
from vtssl.tasks.images import ImageCollator

Batches = Generator[tuple[Batch, int], None, None]

_FEWEST_CORES_FOR_A_WORKER = 5


class BatchPipeline:
    """`frozen` has the towers that do not train. Their features are cached, unless their input is augmented."""

    def __init__(
        self,
        sampler: Sampler,
        model: Model,
        frozen: Mapping[str, CachedTower],
        config: Config,
        processes: Processes,
        validating: bool = False,
    ) -> None:
        self.sampler = sampler
        self.encoding_seconds = 0.0
        """What frozen towers and views took of the last batch's time, which was no wait for data."""
        self._device = model.device
        self._named: set[str] = set()
        self._cached: dict[str, CachedTower] = {}
        self._views = ViewAugmentation(config.augment, config.views, config.data.image_size)
        pairs: Collator
        if model.task:
            pairs = model.task.collator(model.first_tower, config, training=not validating)
        elif model.text_tower:
            pairs = self._caption_pairs(model, frozen, config, validating)
        else:
            # Validation is augmented too, the same way each time, or X would be S.
            resize = model.needed_image_tower().resize._replace(size=self._views.source_size)
            pairs = ViewCollator(
                ResizedImageCache(resize, config.data.reduced_decoding), PAIRS[config.data.pairs].two_images
            )
        if (
            isinstance(pairs, ViewCollator | ImageCollator)
            and sampler.records
            and not validating
            and config.train.steps != 0
        ):
            pairs.resized.hold(sampler.records, show=processes.is_main)
        # A GPU's work is queued, so a copy on this stream runs while it still finishes the step before.
        self._copying = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self.workers = _workers(model.device) if config.data.workers is None else config.data.workers
        slots = processes.share(sampler.batch_size)
        self._loader = Loader(sampler, pairs, slots, config.seed, self.workers, pin=model.device.type == "cuda")

    def batches(self, steps: range) -> Batches:
        """Each with the number of its images that were replaced."""
        with closing(self._loader.batches(steps)) as loaded:
            for (x, s, keys), skipped in loaded:
                for message in set(skipped) - self._named:
                    self._named.add(message)
                    log.warning(f"{message} Another takes its place.")
                started = time.perf_counter()
                x, s = self._finished(x, "image"), self._finished(s, "text")
                self.encoding_seconds = time.perf_counter() - started
                yield Batch(*map(self._to_device, (x, s, keys))), len(skipped)

    def _caption_pairs(
        self, model: Model, frozen: Mapping[str, CachedTower], config: Config, validating: bool
    ) -> Collator:
        augment = NO_AUGMENTATION if validating else config.augment
        changes = replace(augment, stretch=NO_AUGMENTATION.stretch) != NO_AUGMENTATION
        self._cached = {modality: tower for modality, tower in frozen.items() if not (modality == "image" and changes)}
        caches = {modality: tower.cache for modality, tower in self._cached.items()}
        augmentation = Augmentation(
            augment, model.needed_image_tower().resize, config.data.reduced_decoding and changes
        )
        return CaptionCollator(augmentation, model.needed_text_tower().tokenizer, config.seed, caches)

    def _finished(self, side: Any, cached_as: str) -> Any:
        if isinstance(side, ViewInputs):
            return self._views(side._replace(pixels=self._to_device(side.pixels)))
        return self._cached[cached_as](side) if cached_as in self._cached else side

    def _to_device(self, part: Any) -> Any:
        """Tokens and targets stay on the host, where their tower packs them and their task picks them."""
        if not isinstance(part, Tensor):
            return part
        if self._copying is None or part.is_cuda:
            return part.to(self._device)
        with torch.cuda.stream(self._copying):
            part = part.to(self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._copying)
        part.record_stream(computing)
        return part


def _workers(device: torch.device) -> int:
    if device.type != "cpu":
        return min(12, cores_per_process())
    # The towers' threads wait for each other, so a worker that takes a core from one holds up all.
    return int(cores_per_process() >= _FEWEST_CORES_FOR_A_WORKER)
