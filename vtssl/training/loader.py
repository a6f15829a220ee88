"""Decodes this process's share of each batch, in worker processes."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import torch

from vtssl.data.images.decoding import BadImage
from vtssl.data.sampling.samplers import Sampler
from vtssl.errors import InputError
from vtssl.seeds import stable_hash
from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.training.workers import in_workers

# A worker counts as stuck after so many seconds, and so many more for each row of its batch.
STUCK_AFTER, SECONDS_FOR_A_ROW = 120, 1


class Loaded(NamedTuple):
    """A worker's batch, or None if it could not be filled, and a message for each image that was replaced."""

    batch: Batch | None
    skipped: list[str]


class Loader:
    """Loads the rows `slots` of each batch. Every row is seeded by its step and slot, so any split gives the same."""

    def __init__(
        self, sampler: Sampler, collator: Collator, slots: range, seed: int, workers: int, pin: bool = False
    ) -> None:
        self.sampler, self._collator, self._slots = sampler, collator, slots
        self._seed, self._workers, self._pin = seed, workers, pin

    def batches(self, steps: range, repeat: bool = False) -> Generator[tuple[Batch, list[str]], None, None]:
        """Yields a batch for each of `steps`, for ever if they `repeat`. Earlier steps are skipped without decoding."""
        failures: list[Exception] = []

        def plans() -> Iterator[tuple[int, Any]]:
            """Yields the plans. An error is kept until the batches before it are taken and the workers have ended."""
            try:
                for _ in itertools.count() if repeat else range(1):
                    yield from zip(steps, self.sampler.plans(steps.start, self._slots), strict=False)
            except Exception as error:
                failures.append(error)

        if workers := min(self._workers, len(steps)):
            loaded = in_workers(self, plans(), workers, self._pin, STUCK_AFTER + SECONDS_FOR_A_ROW * len(self._slots))
        else:
            loaded = (self[plan] for plan in plans())
        with closing(loaded):
            for batch, skipped in loaded:
                if batch is None:
                    raise InputError(f"{skipped[-1]} So are all that were tried in its place. Check the image folder.")
                yield batch, skipped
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
