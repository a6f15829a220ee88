"""What every task provides. To add one, subclass `Task` or `PredictionTask`, and add a line to `registry.TASKS`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch

from vtssl.data.records import Records, Warn
from vtssl.data.sampling.samplers import IndexSampler, Sampler
from vtssl.data.sampling.stream import StreamSampler
from vtssl.data.sources.hints import hint_for
from vtssl.data.sources.shards.catalogue import Catalogue
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.network.cached import Lookup
from vtssl.network.model import Model
from vtssl.registry import TERMS, resolve
from vtssl.settings.config import Config
from vtssl.tasks.augmentation.transform import Transform
from vtssl.tasks.batch import Batch, Collator
from vtssl.tasks.terms.base import BaseTerm

# The feature cache of each frozen tower, under "image" or "text".
Caches = Mapping[str, Lookup]

_TEXTS_TRIED = 2000


class Task(ABC):
    """A task holds settings but no weights. Unless it is a `PredictionTask`, a tower encodes both X and S."""

    sampler_type: ClassVar[type[IndexSampler]] = IndexSampler
    term_types: ClassVar[dict[str, type[BaseTerm]]] = {}
    """The terms that take another form with this task's signal than `registry.TERMS` gives."""
    is_pretext = False
    """Whether evaluation scores how well the model does this task itself."""
    passes = 1
    """The number of epochs that it takes to show a record in each of its forms."""

    def __init__(self, config: Config, transform: Transform | None = None) -> None:
        self.config, self.transform = config, transform

    def training_records(self, splits: Splits, warn: Warn) -> Records:
        return splits.train

    def select(self, records: Records, warn: Warn) -> Records:
        """The records that can make a pair."""
        return records

    def why_unusable(self, records: Records) -> InputError:
        """The error for a training set of which `select` keeps nothing."""
        hint = hint_for(records.source) or " If a column has an unusual name, set data.caption_column."
        return InputError(f"{records.source} has nothing that data.pairs {self.config.data.pairs} can train on.{hint}")

    def sampler(self, records: Records, warn: Warn, training: bool = True) -> IndexSampler:
        return self.sampler_type(self.select(records, warn), self.config.train.batch_size, self.config.seed)

    def stream_sampler(self, catalogue: Catalogue, warn: Warn) -> StreamSampler:
        if (sampler := self._stream(catalogue, None)).is_empty():
            raise InputError(f"{catalogue.source} holds no image.")
        return sampler

    def warn_of_data(self, model: Model, sampler: Sampler, warn: Warn) -> None:
        """Says what this model cannot learn from this training set."""
        if model.text_tower and sampler.records:
            texts = sampler.records.captions
            spread = [texts[index] for index in range(0, len(texts), max(1, len(texts) // _TEXTS_TRIED))]
            if problem := model.text_tower.tokenizer.count(spread).problem():
                warn(problem)

    @abstractmethod
    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        """Makes the batches. It may look an input up in `caches`, unless it changes that input at random."""

    def partners(self, records: Records) -> np.ndarray:
        """For each record, the one that its signal comes from when information is estimated."""
        return np.arange(len(records))

    def terms(self) -> dict[str, BaseTerm]:
        """The built-in terms that are on, under the names that they are logged by."""
        kinds = {name: resolve(term.code) for name, term in TERMS.items()} | self.term_types
        return {name: kinds[name](weight, self.config.objective) for name, weight in self.config.weights.items()}

    def example(self, model: Model) -> Batch:
        """A batch of two rows, which shows the weights that the loss depends on."""
        x, s = (model.tower(side).example() for side in self.config.task.sides)
        return Batch(x, s, torch.empty(2, 0))

    def _stream(self, catalogue: Catalogue, texts: str | None) -> StreamSampler:
        return StreamSampler(catalogue, self.config.data, self.config.train.batch_size, self.config.seed, texts)


def task_of(config: Config, transform: Transform | None = None) -> Task:
    return resolve(config.task.code)(config, transform)
