"""Decodes this process's share of each batch, in worker processes."""

import gc
import signal
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from vtssl.data.batching.batch import Batch, Collator, Pair
from vtssl.data.batching.samplers import Sampler
from vtssl.data.images.decoding import BadImage
from vtssl.errors import InputError
from vtssl.seeds import stable_hash


class Loaded(NamedTuple):
    """A worker's batch, or None if it could not be filled, and a message for each image that was replaced."""

    batch: Batch | None
    skipped: list[str]


class Loader(Dataset[Loaded]):
    """Loads the rows `slots` of each batch. Every row is seeded by its step and slot, so any split gives the same."""

    def __init__(
        self, sampler: Sampler, collator: Collator, slots: range, seed: int, workers: int, pin: bool = False
    ) -> None:
        self.sampler, self._collator, self._slots = sampler, collator, slots
        self._seed, self._workers, self._pin = seed, workers, pin

    def batches(self, steps: range) -> Generator[tuple[Batch, list[str]], None, None]:
        """Yields a batch for each of `steps`. Earlier steps are skipped without decoding anything."""
        failures: list[Exception] = []

        def plans() -> Iterator[tuple[int, Any]]:
            """Yields the plans. An error is kept until the batches before it are taken and the workers have ended."""
            try:
                yield from zip(steps, self.sampler.plans(steps.start, self._slots), strict=False)
            except Exception as error:
                failures.append(error)

        loader = DataLoader(
            self,
            batch_size=None,
            sampler=plans(),
            collate_fn=_as_it_is,
            num_workers=self._workers,
            # Each item is a whole batch, which may be huge.
            prefetch_factor=1 if self._workers else None,
            pin_memory=self._pin,
            worker_init_fn=_start_worker,
            # Without a generator of its own, starting a loader draws from the global one.
            generator=torch.Generator(),
        )
        iterator: Any = iter(loader)
        try:
            for batch, skipped in iterator:
                if batch is None:
                    raise InputError(f"{skipped[-1]} So are all that were tried in its place. Check the image folder.")
                yield batch, skipped
        finally:
            # A traceback would keep the workers alive, and Python would wait for them at exit.
            if self._workers:
                iterator._shutdown_workers()
        if failures:
            raise failures[0]

    def __getitem__(self, item: tuple[int, Any]) -> Loaded:
        step, plan = item
        pairs: list[Pair] = []
        skipped: list[str] = []
        with torch.random.fork_rng(devices=[]):
            for slot in self._slots:
                torch.default_generator.manual_seed(stable_hash(self._seed, "augment", step, slot))
                pair = self._first_readable(plan, slot, skipped)
                if pair is None:
                    return Loaded(None, skipped)
                pairs.append(pair)
        return Loaded(self._collator.collate(pairs), skipped)

    def _first_readable(self, plan: Any, slot: int, skipped: list[str]) -> Pair | None:
        for attempt, sample in enumerate(self.sampler.candidates(plan, slot)):
            try:
                return self._collator.make(sample)
            except BadImage as error:
                if attempt == 0:
                    skipped.append(str(error))
        return None


def _as_it_is(loaded: Any) -> Any:
    return loaded


def _start_worker(_worker: int) -> None:
    # A collection writes to every object, and so would copy all that the fork shares.
    gc.freeze()
    # Ctrl-C and Slurm signal every process, but the workers must last until the checkpoint is saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
