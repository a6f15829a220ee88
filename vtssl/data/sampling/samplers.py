"""Samplers choose the records of each batch, as a function of the seed and the step, whatever the hardware."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from vtssl.data.images.decoding import HeldImage, StoredImage
from vtssl.data.records import Records
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.seeds import stable_hash
from vtssl.settings.plan import DataFacts

FALLBACKS = 8


class Sample(NamedTuple):
    """A record as a sampler hands it to a collator."""

    image: StoredImage | HeldImage
    captions: Sequence[str]
    epoch: int
    other: StoredImage | None = None
    """Another image of its class."""
    labels: Collection[str] = ()
    """Filled in only by samplers that draw by label."""
    digest: int = 0
    """The same for all copies of the image, and for all of its group. 0 if it is not known."""
    content: int = 0
    """The digest of this very file, by which its features are cached. 0 if it has yet to be computed."""


class Sampler(Protocol):
    """Chooses the records of each batch. The main process plans a batch, and a worker looks up its rows."""

    batch_size: int
    unit: str
    """What an epoch counts, such as images."""

    @property
    def epoch_size(self) -> int: ...

    @property
    def records(self) -> Records | None:
        """The records that are sampled, or None for a stream."""

    def facts(self) -> DataFacts: ...

    def plans(self, start: int, slots: range) -> Iterator[Any]:
        """A plan for each step from `start` on, of which only `slots` will be asked for."""

    def candidates(self, plan: Any, slot: int) -> Iterator[Sample]:
        """Yields the record in a slot, then fallbacks to use if its image is unreadable."""

    def captions(self) -> Iterator[str]:
        """Yields text to train a tokenizer on."""

    def fingerprint(self) -> str:
        """A hash that changes when the data does."""

    def trained_on(self) -> TrainedOn:
        """What it draws from. A stream knows only what it has read so far."""


class Drawn(NamedTuple):
    step: int
    rows: np.ndarray


class IndexSampler:
    """Shuffles the records in each epoch. Epochs follow each other without a gap, so every batch is full."""

    unit = "images"

    def __init__(self, records: Records, batch_size: int, seed: int) -> None:
        self.batch_size = batch_size
        self.records = records
        self._seed = seed

    @property
    def epoch_size(self) -> int:
        return len(self.records)

    def over(self, records: Records, batch_size: int) -> Self:
        """The same kind of sampler for a part of its records."""
        return type(self)(records, batch_size, self._seed)

    def facts(self) -> DataFacts:
        captions = self.records.caption_counts()
        return DataFacts(self.epoch_size, self.unit, False, math.ceil(captions.mean().round(1)), int(captions.max()))

    def plans(self, start: int, slots: range) -> Iterator[Drawn]:
        step, carried = 0, np.empty(0, dtype=np.int64)
        for epoch in itertools.count():
            order = np.random.default_rng(stable_hash(self._seed, "order", epoch)).permutation(self.epoch_size)
            # The batch that spans two epochs is filled with images that it does not hold yet.
            filling = np.flatnonzero(~np.isin(order[: self.batch_size], carried))[: self.batch_size - len(carried)]
            rows = np.concatenate([carried, order[filling], np.delete(order, filling)])
            full = len(rows) // self.batch_size
            for index in range(max(0, start - step), full):
                yield Drawn(step + index, rows[index * self.batch_size : (index + 1) * self.batch_size])
            step, carried = step + full, rows[full * self.batch_size :]

    def candidates(self, plan: Drawn, slot: int) -> Iterator[Sample]:
        epoch = (plan.step * self.batch_size + slot) // self.epoch_size
        yield self.sample(plan.rows[slot], epoch)
        # Slots take turns through the images outside the batch, so two slots do not pick the same one.
        order = np.random.default_rng(stable_hash(self._seed, "stand-ins", plan.step)).choice(
            self.epoch_size, min(self.epoch_size, (FALLBACKS + 1) * self.batch_size), replace=False
        )
        outside = order[~np.isin(order, plan.rows)][slot :: self.batch_size]
        # Small data has too few of those. The loss keeps a repeated image from being its own negative.
        for row in [*outside, *np.roll(order, -slot)[:FALLBACKS]]:
            yield self.sample(row, epoch)

    def captions(self) -> Iterator[str]:
        return iter(self.records.captions)

    def fingerprint(self) -> str:
        return self.records.fingerprint()

    def trained_on(self) -> TrainedOn:
        return self._trained_on

    @cached_property
    def _trained_on(self) -> TrainedOn:
        return TrainedOn.of(self.records)

    def record_of(self, row: int) -> int:
        return row

    def sample(self, row: int, epoch: int) -> Sample:
        image, captions, _ = self.records[row]
        return Sample(
            image, captions, epoch, digest=int(self.records.groups[row]), content=int(self.records.digests[row])
        )


class LabelSampler(IndexSampler):
    """Hands on each record's labels too."""

    unit = "labelled examples"

    def fingerprint(self) -> str:
        return super().fingerprint() + self.records.label_fingerprint()

    def sample(self, row: int, epoch: int) -> Sample:
        image, captions, labels = self.records[row]
        return Sample(image, captions, epoch, labels=labels, content=int(self.records.digests[row]))


class ClassSampler(IndexSampler):
    """Draws each class once an epoch, as two of its images at random. Every record must have one label."""

    unit = "classes"

    def __init__(self, records: Records, batch_size: int, seed: int) -> None:
        super().__init__(records, batch_size, seed)
        self._members, self._starts = records.by_class()

    @property
    def epoch_size(self) -> int:
        return len(self._starts) - 1

    def fingerprint(self) -> str:
        return f"{stable_hash(super().fingerprint(), self._members.tobytes(), self._starts.tobytes()):x}"

    def sample(self, row: int, epoch: int) -> Sample:
        members = self._members[self._starts[row] : self._starts[row + 1]]
        draws, first = divmod(stable_hash(self._seed, "members", epoch, row), len(members))
        second = (first + 1 + draws % max(1, len(members) - 1)) % len(members)
        image, captions, labels = self.records[members[first]]
        return Sample(image, captions, epoch, self.records.image(members[second]), labels)


def labelled_share(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of `share` of the images, evenly from each class, and with at least one of each.

    An image with several labels counts under its rarest. A larger share holds a smaller one.
    """
    order = np.random.default_rng(stable_hash(seed, "label share")).permutation(len(labels))
    groups = rarest_labels(labels)[order]
    keep = np.zeros(len(labels), dtype=bool)
    for group in np.unique(groups):
        rows = order[groups == group]
        keep[rows[: max(1, round(share * len(rows)))]] = True
    return keep


def rarest_labels(labels: np.ndarray) -> np.ndarray:
    """The rarest label of each image, or -1 where it has none."""
    by_rarity = labels.sum(axis=0).argsort(kind="stable")
    return np.where(labels.any(axis=1), by_rarity[labels[:, by_rarity].argmax(axis=1)], -1)


class SentenceSampler(IndexSampler):
    """Its rows are sentences. Every record has at least one."""

    unit = "sentences"

    def __init__(self, records: Records, batch_size: int, seed: int) -> None:
        super().__init__(records, batch_size, seed)
        self._ends = records.caption_counts().cumsum()

    @property
    def epoch_size(self) -> int:
        return len(self.records.captions)

    def record_of(self, row: int) -> int:
        return int(self._ends.searchsorted(row, "right"))

    def sample(self, row: int, epoch: int) -> Sample:
        return Sample(self.records.image(self.record_of(row)), [self.records.captions[row]], epoch)


class SentencePairSampler(SentenceSampler):
    """Its samples have three captions: a sentence, the one after it, and one from another document."""

    unit = "pairs of sentences"

    def __init__(self, records: Records, batch_size: int, seed: int) -> None:
        super().__init__(records, batch_size, seed)
        self._pair_ends = self._ends - np.arange(1, len(records) + 1)

    @property
    def epoch_size(self) -> int:
        return len(self.records.captions) - len(self.records)

    def record_of(self, row: int) -> int:
        return int(self._pair_ends.searchsorted(row, "right"))

    def sample(self, row: int, epoch: int) -> Sample:
        record, sentences = self.record_of(row), self.records.captions
        first = row + record
        # Like the true one, it does not open its document: opening sentences could be told by their style.
        start, end = int(self._pair_ends[record - 1]) if record else 0, int(self._pair_ends[record])
        other = (end + stable_hash(self._seed, "other", epoch, row) % (self.epoch_size - end + start)) % self.epoch_size
        rows = (first, first + 1, other + self.record_of(other) + 1)
        return Sample(self.records.image(record), [sentences[index] for index in rows], epoch)
