"""A model's results on a data set, as the flat dictionaries that go into eval/."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from vtssl.config import Config
from vtssl.data.records import Records
from vtssl.data.sources import Splits
from vtssl.distributed import Processes
from vtssl.errors import InputError
from vtssl.evaluation.features import Features, image_features, text_features
from vtssl.evaluation.metrics import average_precisions, multi_label_metrics, single_label_metrics
from vtssl.evaluation.probe import fit_probe, frequency_logits
from vtssl.evaluation.retrieval import recalls, retrieval_ranks
from vtssl.model import Model

Result = dict[str, Any]


@dataclass
class Evaluator:
    """Encodes each split once. Every process computes every result, so that none waits and times out."""

    model: Model
    config: Config
    splits: Splits
    val: Records
    processes: Processes

    @cached_property
    def train(self) -> Records:
        self.splits.warn_of_overlap(self.processes.warn)
        return self.splits.train

    def has_labels(self) -> bool:
        return bool(self.val.label_counts().any() and self.train.label_counts().any())

    def has_captions(self) -> bool:
        return len(self.val.captions) > 0

    def linear(self) -> Result:
        exclusive = not (self.train.multi_label or self.val.multi_label)
        classes = list(dict.fromkeys([*self.train.classes, *self.val.classes]))
        train_z, train_labels = self._labelled(self._train, classes, exclusive)
        val_z, truth = self._labelled(self._val, classes, exclusive)
        if truth.all() or not truth.any():
            raise InputError(f"The labels of {self.val.source} do not vary, so a probe cannot be scored on them.")
        labels = torch.from_numpy(train_labels)
        settings = (self.config.probe.penalty, self.config.seed, self.processes.is_main)
        probe = fit_probe(train_z.to(self.model.device), labels, exclusive, *settings)
        logits = probe(val_z).numpy()
        guess = np.broadcast_to(frequency_logits(labels, exclusive).numpy(), truth.shape)
        measure = single_label_metrics if exclusive else multi_label_metrics
        precisions = average_precisions(truth, logits)
        return {
            **measure(truth, logits),
            **{f"baseline_{name}": value for name, value in measure(truth, guess).items()},
            "penalty": probe.penalty,
            **self._about(len(truth)),
            "train_images": len(labels),
            "unreadable_train_images": self._train.unreadable,
            "classes": len(classes),
            "classes_without_positives": precisions.count(None),
            **{f"average_precision/{name}": value for name, value in zip(classes, precisions, strict=True)},
        }

    def retrieval(self) -> Result:
        counts = self._val.records.caption_counts()
        ids: dict[str, int] = {}
        text_of = [ids.setdefault(caption, len(ids)) for caption in self._val.records.captions]
        image_of = np.repeat(np.arange(np.count_nonzero(counts)), counts[counts > 0])
        pairs = torch.from_numpy(np.stack([image_of, text_of], axis=1))
        images = self.model.project(self._val.z[np.flatnonzero(counts).tolist()])
        self._note_left_out(counts > 0, self._val.records, "caption")
        ranks = retrieval_ranks(images, text_features(self.model, list(ids), self.processes), pairs)
        return {**recalls(ranks), **self._about(len(images)), "captions": len(pairs)}

    @cached_property
    def _train(self) -> Features:
        return image_features(self.model, self.train, self.processes, self.config.data.max_bad_share)

    @cached_property
    def _val(self) -> Features:
        return image_features(self.model, self.val, self.processes, self.config.data.max_bad_share)

    def _labelled(self, features: Features, classes: list[str], exclusive: bool) -> tuple[torch.Tensor, np.ndarray]:
        """Among several labels, none is an answer too. Where each image has one, none means unknown."""
        labels = features.records.label_matrix(classes)
        keep = features.records.label_counts() > 0
        if not exclusive or keep.all():
            return features.z, labels
        self._note_left_out(keep, features.records, "label")
        return features.z[torch.from_numpy(keep)], labels[keep]

    def _note_left_out(self, keep: np.ndarray, records: Records, what: str) -> None:
        if not keep.all():
            self.processes.warn(f"{np.sum(~keep)} images of {records.source} have no {what} and are left out.")

    def _about(self, images: int) -> Result:
        return {
            "split": "val",
            "data": self.val.source,
            "images": images,
            "unreadable_images": self._val.unreadable,
        }
