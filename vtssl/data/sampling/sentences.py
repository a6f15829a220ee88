"""Samplers whose rows are sentences. Every record has at least one."""

import numpy as np

from vtssl.data.records import Records
from vtssl.data.sampling.samplers import IndexSampler, Sample
from vtssl.seeds import stable_hash


class SentenceSampler(IndexSampler):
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
