"""Training on shards behind URLs.

Every process draws the same samples in the same order, so a batch is a function of the seed and the step, and no
process can run out before another. Where shards have an index, each of several processes draws from that, and its
workers fetch its own samples alone. Otherwise each process reads the whole stream.
"""

import io
import itertools
import os
import random
import tarfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vtssl.console import log, track
from vtssl.data.images.decoding import HeldImage
from vtssl.data.records import as_captions
from vtssl.data.sampling.samplers import FALLBACKS, Sample
from vtssl.data.sources.digests import digest_of
from vtssl.data.sources.shards.catalogue import Catalogue, Shard
from vtssl.data.sources.shards.index import Span, read_index
from vtssl.data.sources.shards.remote import RemoteFile, fetch_part, has_ranges
from vtssl.data.sources.shards.samples import Described, Member, check_end, damaged, member_of, samples_of
from vtssl.data.sources.split_names import split_of
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.errors import InputError, first_line
from vtssl.seeds import stable_hash
from vtssl.settings.plan import DataFacts
from vtssl.settings.sections import Source
from vtssl.threads import batched, one_ahead

SHUFFLED_AMONG = 2048
_CAPTIONS_FOR_A_VOCABULARY = 200_000

_FETCHED_AT_ONCE = 16

T = TypeVar("T")


class Place(NamedTuple):
    """A sample that has yet to be fetched."""

    span: Span
    epoch: int


class Drawn(NamedTuple):
    slots: range
    drawn: dict[int, Sample | Place]
    """For `slots`, and for those after them, which stand in for an unreadable image."""


class StreamSampler:
    """Samples from a stream of shards. An epoch is whole batches, and leaves out the few samples that remain.

    `texts` names the part of a sample that serves as its captions. Samples without it are passed over.
    """

    records = None
    unit = "images"

    def __init__(
        self, catalogue: Catalogue, data: Source, batch_size: int, seed: int, texts: str | None = "captions"
    ) -> None:
        self.batch_size, self._seed = batch_size, seed
        self._catalogue, self._data, self._texts = catalogue, data, texts
        self.held_back: set[int] = set()
        """The digests of validation and test images. The next sample takes the place of one."""
        self._digests: dict[str, array] = {}

    @property
    def epoch_size(self) -> int:
        return self.facts().epoch_size(self.batch_size)

    def facts(self) -> DataFacts:
        return DataFacts(self._samples, is_stream=True)

    def is_empty(self) -> bool:
        return not any(self._read(self._catalogue.shards)) if self._data.samples else not self._samples

    def plans(self, start: int, slots: range) -> Iterator[Drawn]:
        wanted = [slot % self.batch_size for slot in range(slots.start, slots.stop + FALLBACKS)]
        first_epoch, passed = divmod(start * self.batch_size, self.epoch_size)
        read = self._places if len(slots) < self.batch_size and self._is_indexed else self._read
        draws = itertools.chain.from_iterable(self._epoch(epoch, read) for epoch in itertools.count(first_epoch))
        batches = batched(itertools.islice(draws, passed, None), self.batch_size)
        return one_ahead(Drawn(slots, {slot: batch[slot] for slot in wanted}) for batch in batches)

    def candidates(self, plan: Drawn, slot: int) -> Iterator[Sample]:
        if isinstance(plan.drawn[slot], Place):  # All of the share at once, since each request mostly waits.
            fetched = list(_requests(os.getpid()).map(self._fetched, (plan.drawn[own] for own in plan.slots)))
            plan.drawn.update(zip(plan.slots, fetched, strict=True))
        # The loss keeps a repeated image from being its own negative.
        near = [(slot + step) % self.batch_size for step in range(FALLBACKS + 1)]
        samples = (self._fetched(plan.drawn[own]) for own in itertools.chain(near, plan.drawn))
        free = (sample for sample in samples if sample.digest not in self.held_back)
        if (first := next(free, None)) is None:
            raise InputError(
                f"Much of {self._catalogue.source} is in the validation or the test set too. Name other data for "
                "those, or pass --data.allow_overlap true."
            )
        return itertools.chain([first], itertools.islice(free, FALLBACKS))

    def captions(self) -> Iterator[str]:
        captions = (caption for sample in self._read(self._catalogue.shards) for caption in sample.captions)
        return itertools.islice(captions, _CAPTIONS_FOR_A_VOCABULARY)

    def fingerprint(self) -> str:
        return f"{stable_hash(self._samples, *self._catalogue.shards):x}"

    def trained_on(self) -> TrainedOn:
        # Slices, since the thread that reads ahead cannot append to an array that NumPy is looking at.
        read = np.concatenate([np.zeros(0, np.int64), *(own[:] for own in list(self._digests.values()))])
        old = ("It trained on shards whose index has no digests. Packing them again adds those.",)
        return TrainedOn(
            np.setdiff1d(read, [0, *self.held_back]), unknown=old if (read == 0).any() else (), exact_only=True
        )

    def _noting(self, shard: Shard, digests: Iterable[tuple[int, T]]) -> Iterator[T]:
        """Yields a shard's samples, and keeps the digests of those that no earlier pass has reached."""
        known = self._digests.setdefault(shard.address, array("q"))
        for position, (digest, sample) in enumerate(digests):
            known.extend([digest] if position == len(known) else [])
            yield sample

    @cached_property
    def _samples(self) -> int:
        shards = self._catalogue.shards
        if self._data.samples:
            return self._data.samples
        counts = [{"captions": shard.captioned, None: shard.images}.get(self._texts) for shard in shards]
        if None not in counts:
            return sum(filter(None, counts))
        count = sum(1 for _ in self._read(track(shards, "Counting samples", len(shards))))
        if count:
            log.info(f"The shards hold {count} usable images. --data.samples {count} would skip this pass.")
        return count

    @cached_property
    def _is_indexed(self) -> bool:
        first = self._catalogue.shards[0]
        return read_index(first, self._texts) is not None and has_ranges(first.address)

    def _places(self, shards: Iterable[Shard], epoch: int) -> Iterator[Sample | Place]:
        """The samples that `_read` gives, without reading them."""
        for shard in shards:
            spans = read_index(shard, self._texts)
            places = ((span.digest, Place(span, epoch)) for span in spans or ())
            yield from self._read([shard], epoch) if spans is None else self._noting(shard, places)

    def _fetched(self, drawn: Sample | Place) -> Sample:
        if not isinstance(drawn, Place):
            return drawn
        (shard, start, stop, _), epoch = drawn
        part = io.BytesIO(fetch_part(shard.address, start, stop) + bytes(2 * tarfile.BLOCKSIZE))
        if len(found := list(self._samples_in(_members(part, shard), shard, epoch))) != 1:
            raise damaged(shard.address, f"its index expects a sample at byte {start}")
        return found[0]

    def _epoch(self, epoch: int, read: Callable[[list[Shard], int], Iterator[T]]) -> Iterator[T]:
        rng = random.Random(stable_hash(self._seed, "stream", epoch))
        shards = rng.sample(self._catalogue.shards, len(self._catalogue.shards))
        given = 0
        for sample in itertools.islice(_shuffled(read(shards, epoch), rng), self.epoch_size):
            given += 1
            yield sample
        if given < self.epoch_size:
            raise InputError(
                f"{self._catalogue.source} holds {given} usable images, not {self._samples}. "
                f"Set --data.samples {given}, with a new --out."
            )

    def _read(self, shards: Iterable[Shard], epoch: int = 0) -> Iterator[Sample]:
        for shard in shards:
            file = RemoteFile(shard.address)
            samples = self._samples_in(_members(file, shard), shard, epoch)
            # An empty image is never trained on, and a digest of 0 would stand for one that is not known.
            yield from self._noting(shard, ((own.digest or 1, own) for own in samples))
            check_end(shard.address, file, file.last_read)
            if shard.size not in (None, file.size) or file.size % tarfile.BLOCKSIZE:
                raise damaged(shard.address, f"it ends after {file.size} bytes")

    def _samples_in(self, files: Iterator[tuple[Member, bytes]], shard: Shard, epoch: int) -> Iterator[Sample]:
        for _, own in itertools.groupby(files, lambda item: item[0].key):
            members, contents = zip(*own, strict=True)
            by_name = {member.name: content for member, content in zip(members, contents, strict=True)}
            for position, described in samples_of(members, by_name, shard.address, self._data):
                if sample := self._sample(described, contents[position], shard, epoch):
                    yield sample

    def _sample(self, described: Described, content: bytes, shard: Shard, epoch: int) -> Sample | None:
        name, listed, labels, split, *_ = described
        if split_of(split) in ("val", "test"):
            raise InputError(
                f"{name} in {shard.address} is of the split {split}, and a stream cannot be divided. "
                "Download the shards; or, to train on all of them, pass --data.split_column null."
            )
        listed = as_captions(labels) if self._texts == "labels" else listed
        captions = [caption.strip() for caption in listed if caption.strip()]
        image = HeldImage(name, f"{name} in {shard.address}", content)
        return Sample(image, captions, epoch, digest=digest_of(content)) if captions or not self._texts else None


@cache
def _requests(process: int) -> ThreadPoolExecutor:
    """The threads of one process, since a forked worker has none of its parent's."""
    return ThreadPoolExecutor(_FETCHED_AT_ONCE)


def _members(file: Any, shard: Shard) -> Iterator[tuple[Member, bytes]]:
    from webdataset.tariterators import tar_file_iterator  # It imports torch.

    last_key, passed = None, set()
    try:
        for entry in tar_file_iterator(file):
            if not (member := member_of(entry["fname"])):
                continue
            if member.key != last_key and member.key in passed:
                raise InputError(
                    f"The files of {member.key} are not adjacent in {shard.address}, as a stream needs them. "
                    "Download the shards, or pack them with `tar --sort=name`."
                )
            passed.add(last_key := member.key)
            yield member, entry["data"]
    except tarfile.TarError as error:
        raise damaged(shard.address, first_line(error).partition(" @ ")[0]) from None


def _shuffled(draws: Iterator[T], rng: random.Random) -> Iterator[T]:
    held = list(itertools.islice(draws, SHUFFLED_AMONG))
    for sample in draws:
        place = rng.randrange(len(held))
        yield held[place]
        held[place] = sample
    yield from rng.sample(held, len(held))
