"""From the loader's batches to the step's: cached features filled in, views made, and tensors on the device."""

import math
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch
from torch import Tensor

from vtssl.console import log
from vtssl.data.sampling.samplers import Sampler
from vtssl.network.cached import CachedRows, CachedTower
from vtssl.network.model import Model
from vtssl.runtime.devices import send
from vtssl.runtime.distributed import Processes
from vtssl.settings.config import Config
from vtssl.tasks.augmentation.views import ViewAugmentation, ViewInputs
from vtssl.tasks.base import Task
from vtssl.tasks.batch import Batch
from vtssl.threads import cores_per_process
from vtssl.training.loader import Loader
from vtssl.training.workers import start_method

Batches = Generator[tuple[Batch, int], None, None]

_FEWEST_CORES_FOR_A_WORKER = 5
# Each holds a batch in shared memory.
_MOST_WORKERS = 32


class BatchPipeline:
    """A task's batches, ready for the step. `frozen` has the towers and trunks that do not train, behind caches."""

    def __init__(
        self,
        task: Task,
        sampler: Sampler,
        model: Model,
        frozen: Mapping[str, CachedTower],
        processes: Processes,
        training: bool = True,
    ) -> None:
        self.sampler, config = sampler, task.config
        self.encoding_seconds = 0.0
        """The part of the last batch's time that frozen towers and views took, and that was no wait for data."""
        self.new_inputs: dict[str, tuple[int, float]] = {}
        """For each side that the last batch took from a cache, how many inputs were not there, and their seconds."""
        self.waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered for each wait for the loader."""
        self._device, self.frozen = model.device, frozen
        self._named: set[str] = set()
        self._views = ViewAugmentation(config.augment, config.views, config.data.image_size)
        collator = task.collator(model, training, {side: tower.cache for side, tower in frozen.items()})
        if collator.resized and sampler.records and training and config.train.steps != 0:
            collator.resized.hold(sampler.records, show=processes.is_main)
        # A GPU's work is queued, so a copy on this stream runs while it still finishes the step before.
        self._copying = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self.workers = loader_workers(config, model.device)
        slots = processes.share(sampler.batch_size)
        self._loader = Loader(sampler, collator, slots, config.seed, self.workers, pin=model.device.type == "cuda")

    def batches(self, steps: range, repeat: bool = False) -> Batches:
        """Yields each step's batch, with the number of its images that were unreadable and so replaced."""
        with closing(self._loader.batches(steps, repeat)) as loaded:
            while True:
                with self.waiting():
                    if (taken := next(loaded, None)) is None:
                        return
                (x, s, keys, targets), skipped = taken
                for message in set(skipped) - self._named:
                    self._named.add(message)
                    log.warning(f"{message} Another takes its place.")
                started = time.perf_counter()
                x, s = self._finished(x), self._finished(s)
                targets = {name: self._finished(own, is_target=True) for name, own in targets.items()}
                self.encoding_seconds = time.perf_counter() - started
                x, s, keys = map(self._to_device, (x, s, keys))
                yield Batch(x, s, keys, targets), len(skipped)

    def distinct_inputs(self) -> dict[str, float]:
        """How many different inputs each cache can be asked for. A stream is not counted."""
        records = self.sampler.records
        counts = {
            "image": lambda: self.sampler.epoch_size,
            "text": lambda: len(set(map(hash, self.sampler.captions()))),
        }
        return {name: counts[name.split()[-1]]() if records else math.inf for name in self.frozen}

    def _finished(self, side: Any, is_target: bool = False) -> Any:
        if isinstance(side, ViewInputs):
            return self._views(side._replace(pixels=self._to_device(side.pixels)))
        if not isinstance(side, CachedRows):
            return side
        tower = self.frozen[side.modality]
        computed, seconds = tower.computed, tower.seconds
        inputs = tower.embeddings(side) if is_target else tower(side.entries, side.tokens, side.stacked)
        self.new_inputs[side.modality] = tower.computed - computed, tower.seconds - seconds
        return inputs

    def _to_device(self, part: Any) -> Any:
        """Copies a tensor to the device. Tokens and targets stay on the host, which picks rows by them."""
        if not isinstance(part, Tensor):
            return part
        if self._copying is None or part.is_cuda:
            return send(part, self._device)
        with torch.cuda.stream(self._copying):
            part = part.to(self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._copying)
        part.record_stream(computing)
        return part


def loader_workers(config: Config, device: torch.device) -> int:
    if config.data.workers is not None:
        return config.data.workers
    if device.type != "cpu":
        return min(_MOST_WORKERS, max(1, cores_per_process() - 1))
    # The towers' threads wait for each other, so a worker that takes a core from one holds up all. And it gains
    # too little to be worth spawning, which needs a transform that pickles and a script with a main guard.
    return int(cores_per_process() >= _FEWEST_CORES_FOR_A_WORKER and start_method() == "fork")
