"""What evaluations share: the model, the splits, and their features, each computed once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vtssl.console import log
from vtssl.data.records import Records, distinct_classes
from vtssl.data.sampling.samplers import labelled_share
from vtssl.data.sources.splits import Scored, Splits
from vtssl.errors import InputError
from vtssl.evaluation.bootstrap import groups_of
from vtssl.evaluation.features import Features, image_features, record_text_features
from vtssl.evaluation.gallery import RetrievalSet
from vtssl.evaluation.shots import Shots
from vtssl.network.cached import CachedTower, cacheable_trunk
from vtssl.network.identity import weights_identity
from vtssl.network.loading import load
from vtssl.network.model import Model
from vtssl.runtime.distributed import Processes
from vtssl.runtime.kernels.precision import evaluation_precision
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.storage.runs import Result, Run

T = TypeVar("T")
_NOT_TRAINING = {"train.micro_batch_size": None, "train.checkpoint_activations": False}


class Labelled(NamedTuple):
    """Features, and their labels as booleans (rows, classes)."""

    z: Tensor
    labels: np.ndarray


@dataclass
class Context:
    """Features are gathered from all processes, so every process must ask for them, never the main one alone."""

    run: Run
    model: Model
    config: Config
    trained: Config
    """The run's own settings, of which `config` may have changed the data and the evaluation."""
    source: Splits
    processes: Processes
    replaces_probe: bool = False
    """Whether a new linear probe takes the place of one that the run has."""

    def __post_init__(self) -> None:
        self.weights = weights_identity(self.model)
        self.modality = self.config.probe.tower or self.config.task.sides[0]
        self.model.tower(self.modality)  # Says if the model has none.
        self.aligned = self.modality == "image" and self.model.text_tower is not None
        self._cache = self.run.cache(self.config)
        self._computed: dict[str, Any] = {}

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """The result of `compute`, which several evaluations ask for under one name."""
        if name not in self._computed:
            self._computed[name] = compute()
        return self._computed[name]

    @cached_property
    def untrained(self) -> "Context | None":
        """The same data with the run's starting weights, if it kept them."""
        if self.run.untrained.model_step() != 0:
            if self.run.model_step() and self.processes.is_main:
                log.info(f"The starting weights are not in {self.run.untrained.path}, so they are not scored.")
            return None
        other = replace(self, run=self.run.untrained, model=load(self.run.untrained.path, self.model.device))
        # What does not depend on the weights is read, and warned of, once.
        shared = {"_cache", "_scored", "_also_in_validation", "splits", "val", "classes", "exclusive", "train"}
        vars(other).update({name: value for name, value in vars(self).items() if name in shared})
        return other

    @property
    def other_start(self) -> "Context | None":
        """The same, unless the model is its start, which then need not be scored again."""
        return self.untrained if self.untrained and self.untrained.weights != self.weights else None

    @cached_property
    def rows(self) -> str:
        """A hash of the examples that are scored, which tells whether two results can be compared."""
        return f"{stable_hash(self.val.identity(), self.modality):x}"

    def origin(self, has_data: bool = True) -> Result:
        """The keys that tie a result to its weights and its data, and say what that data lacks or should lack."""
        if not has_data:
            return {"weights": self.weights}
        _, left_out, trained_on = self._scored
        overlap = {"allow_overlap": True, "trained_on": trained_on} if self.config.data.allow_overlap else {}
        notes = {
            "also_in_validation": self._also_in_validation,
            "unknown_training": " ".join(self.source.trained_on.unknown),
            "exact_copies_only": self.source.trained_on.exact_only,
        }
        about = {"weights": self.weights, "rows": self.rows, "left_out": left_out}
        if (count := len(np.unique(groups := groups_of(self.val)))) < len(groups):
            about["groups"] = count
        if len(validated := self.source.trained_on.validated):
            about["validated_on"] = int(np.isin(self.val.digests, validated).sum())
        return about | overlap | {key: value for key, value in notes.items() if value}

    @cached_property
    def image_tower(self) -> CachedTower:
        """Where only the last blocks trained, the starting and the trained weights share the work of the others."""
        precision = evaluation_precision(self.config.train.precision, self.model.device)
        config = self.trained.changed({"data.cache_gigabytes": self.config.data.cache_gigabytes, **_NOT_TRAINING})
        # With augmentation, training has left no such cache, and filling one would take more room than it is worth.
        trunk = None if config.augment.is_random else cacheable_trunk(self.model, "image", config)
        return CachedTower(self.model, "image", trunk, self._cache, config, precision)

    @cached_property
    def _scored(self) -> Scored:
        if (scored := self.source.scored(self.run.split)) is None:
            raise InputError(
                "There is no validation set. Name one with --data.val, or train with a higher data.val_share."
            )
        for note in self.source.trained_on.unknown:
            self.processes.warn(f"{note} So none of that is left out of the scores.")
        return scored

    @cached_property
    def _also_in_validation(self) -> int:
        return self.source.also_in_validation(self.held_out) if self.run.split == "test" else 0

    @cached_property
    def held_out(self) -> Records:
        """The validation set, or the test set if that is the run's `split`, without what the model has trained on."""
        return self._scored.records

    @cached_property
    def splits(self) -> Splits | Shots:
        if not (shots := self.config.probe.shots):
            return self.source
        as_it_is = self.config.data.allow_overlap or self.source.is_published(self.run.split)
        return Shots(self.held_out, shots, without_copies=not as_it_is)

    @cached_property
    def val(self) -> Records:
        """The records that are scored."""
        return self.splits.val if isinstance(self.splits, Shots) else self.held_out

    @property
    def has_labels(self) -> bool:
        return bool(self.val.label_counts().any() and self._can_fit and self.splits.train.label_counts().any())

    @property
    def _can_fit(self) -> bool:
        return self.source.has_train or bool(self.config.probe.shots)

    @cached_property
    def val_features(self) -> Features:
        return self.features(self.val)

    @cached_property
    def gallery(self) -> RetrievalSet:
        return RetrievalSet.of(self.model, self.val_features, self.processes)

    @cached_property
    def classes(self) -> list[str]:
        known = self.splits.train.classes if self._can_fit else []
        classes = distinct_classes([*known, *self.val.classes])
        if known and (unseen := classes[len(known) :]):
            self.processes.warn(f"{len(unseen)} classes, such as {unseen[0]!r}, are in no training example.")
        return classes

    @cached_property
    def exclusive(self) -> bool:
        return not ((self._can_fit and self.splits.train.multi_label) or self.val.multi_label)

    @cached_property
    def train(self) -> Records:
        """The training records whose labels may be used."""
        train = self.splits.train
        train = self._answered(train.with_text(self.processes.warn) if self.modality == "text" else train)
        labels, share = train.label_matrix(self.classes), self.config.probe.label_share
        return train.select(labelled_share(labels, share, self.config.seed))

    @cached_property
    def _train_features(self) -> Features:
        return self.features(self.train)

    @cached_property
    def labelled_train(self) -> Labelled:
        records, z, _ = self._train_features
        return Labelled(z, records.label_matrix(self.classes))

    @cached_property
    def labelled_val(self) -> Labelled:
        records, z, _ = self.val_features
        if not (labelled := self._answered(records)):
            raise InputError(f"No image of {records.source} that has a label could be read.")
        return Labelled(z[torch.from_numpy(records.answered(not self.exclusive))], labelled.label_matrix(self.classes))

    @cached_property
    def val_groups(self) -> np.ndarray:
        """The group of each row of `val_features`."""
        return groups_of(self.val_features.records)

    @cached_property
    def labelled_groups(self) -> np.ndarray:
        """The group of each row of `labelled_val`."""
        return self.val_groups[self.val_features.records.answered(not self.exclusive)]

    def about(self, count: int) -> Result:
        """The keys that say what a result was scored on."""
        unit, unreadable = f"{self.modality}s", self.val_features.unreadable
        return {"split": self.run.split, "data": self.val.source, unit: count, f"unreadable_{unit}": unreadable}

    def about_train(self) -> Result:
        """The keys that say what a result was fitted on."""
        unit, (_, z, unreadable), probe = f"train_{self.modality}s", self._train_features, self.config.probe
        return {unit: len(z), f"unreadable_{unit}": unreadable, "label_share": probe.label_share, "shots": probe.shots}

    def features(self, records: Records) -> Features:
        key = f"features of {records.source} {records.fingerprint()} {records.label_fingerprint()}"
        return self.once(key, lambda: self._features(records))

    def _features(self, records: Records) -> Features:
        if self.modality == "text":
            return record_text_features(self.model, records, self.processes)
        return image_features(self.model, self.image_tower, records, self.processes, self.config.data.max_bad_share)

    def _answered(self, records: Records) -> Records:
        return records.having(records.answered(not self.exclusive), "label", self.processes.warn, f"{self.modality}s")
