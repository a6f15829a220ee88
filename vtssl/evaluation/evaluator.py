"""A model's results on a data set, as the flat dictionaries that go into eval/."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from vtssl.config import Config
from vtssl.data.records import Records
from vtssl.data.sources import Shots, Splits
from vtssl.distributed import Processes
from vtssl.errors import InputError
from vtssl.evaluation import classification
from vtssl.evaluation.cached import CachedTower
from vtssl.evaluation.classification import Labelled
from vtssl.evaluation.features import Features, image_features, text_features
from vtssl.evaluation.information import Gauge
from vtssl.evaluation.probe import CannotFit, fit_probe
from vtssl.evaluation.retrieval import Gallery, retrieval_ranks, score_retrieval
from vtssl.model import Model

Result = dict[str, Any]


@dataclass
class Evaluator:
    """Encodes each split once. Every process computes every result, so that none waits and times out."""

    model: Model
    cached: CachedTower
    config: Config
    source: Splits
    held_out: Records
    processes: Processes

    @cached_property
    def splits(self) -> Splits | Shots:
        return Shots(self.held_out, self.config.probe.shots) if self.config.probe.shots else self.source

    @cached_property
    def val(self) -> Records:
        """The images that are scored."""
        return self.splits.val or self.held_out

    def possible(self) -> dict[str, Callable[[], Result]]:
        """The evaluations that the data allows, under the names of their files."""
        labelled = bool(self.val.label_counts().any())
        named = labelled and len(self._classes) > 1 and not all(map(str.isdigit, self._classes))
        can_fit = labelled and bool(self.splits.train.label_counts().any())
        allowed = {
            "retrieval": self.config.has_text and len(self.val.captions) > 0,
            "zero_shot": self.config.has_text and named,
            "neighbours": can_fit,
            "linear": can_fit,
        }
        return {name: getattr(self, name) for name, allows in allowed.items() if allows}

    def linear(self) -> Result:
        train, val, seed = self._labelled_train, self._labelled_val, self.config.seed
        if val.labels.all() or not val.labels.any():
            raise CannotFit(f"The labels of {self.val.source} do not vary, so a probe cannot be scored on them.")
        z, labels = train.z.to(self.model.device), torch.from_numpy(train.labels)
        probe = fit_probe(z, labels, self._exclusive, self.config.probe.penalty, seed, self.processes.is_main)
        scores = classification.score_probe(probe, train.labels, val, self._classes, self._exclusive, seed)
        return self._about(len(val.z)) | self._about_train() | scores

    def neighbours(self) -> Result:
        scores = classification.score_neighbours(self._labelled_train, self._labelled_val, self.config.seed)
        return self._about(len(self._labelled_val.z)) | self._about_train() | scores

    def zero_shot(self) -> Result:
        prompt, (z, labels) = self.config.probe.prompt, self._labelled_val
        prompts = [prompt.replace("{}", name.replace("_", " ")) for name in self._classes]
        images, texts = Labelled(self.model.project(z), labels), self.model.encode_texts(prompts, projected=True)
        scores = classification.score_zero_shot(images, texts, self._exclusive, self.config.seed)
        return self._about(len(z)) | {"prompt": prompt} | scores

    def retrieval(self) -> Result:
        counts = {"captions": len(self.gallery.pairs)}
        return self._about(len(self.gallery.rows)) | counts | score_retrieval(self.gallery, self.config.seed)

    def information(self) -> Result:
        return Gauge(self.config, self.held_out, self.processes)(self.model)

    @cached_property
    def val_features(self) -> Features:
        return image_features(self.model, self.cached, self.val, self.processes, self.config.data.max_bad_share)

    @cached_property
    def gallery(self) -> Gallery:
        records, z, _ = self.val_features
        counts, ids = records.caption_counts(), dict[str, int]()
        self._note_left_out(counts > 0, records, "caption")
        rows = np.flatnonzero(counts).tolist()
        if not rows:
            raise InputError(f"No image of {records.source} that has a caption could be read.")
        text_of = [ids.setdefault(caption, len(ids)) for caption in records.captions]
        pairs = torch.from_numpy(np.stack([np.repeat(np.arange(len(rows)), counts[rows]), text_of], axis=1))
        images, texts = self.model.project(z[rows]), text_features(self.model, list(ids), self.processes)
        return Gallery(rows, images, list(ids), texts, pairs, retrieval_ranks(images, texts, pairs))

    @cached_property
    def _classes(self) -> list[str]:
        known, spellings = self.splits.train.classes, dict[str, str]()
        classes = list(dict.fromkeys([*known, *self.val.classes]))
        for name in classes:
            plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".0").rstrip(".")
            if (other := spellings.setdefault(plain, name)) != name:
                self.processes.warn(
                    f"The labels {other!r} and {name!r} count as two classes. Spell them alike if they are one."
                )
        if known and (unseen := classes[len(known) :]):
            self.processes.warn(f"{len(unseen)} classes, such as {unseen[0]!r}, are in no training image.")
        return classes

    @cached_property
    def _exclusive(self) -> bool:
        return not (self.splits.train.multi_label or self.val.multi_label)

    @cached_property
    def _train_features(self) -> Features:
        self.splits.warn_of_overlap(self.processes.warn)
        train = self.splits.train.select(self._has_an_answer(self.splits.train))
        labels, share = train.label_matrix(self._classes), self.config.probe.label_share
        train = train.select(classification.labelled_share(labels, share, self.config.seed))
        return image_features(self.model, self.cached, train, self.processes, self.config.data.max_bad_share)

    @cached_property
    def _labelled_train(self) -> Labelled:
        records, z, _ = self._train_features
        return Labelled(z, records.label_matrix(self._classes))

    @cached_property
    def _labelled_val(self) -> Labelled:
        records, z, _ = self.val_features
        keep = self._has_an_answer(records)
        if not keep.any():
            raise InputError(f"No image of {records.source} that has a label could be read.")
        return Labelled(z[torch.from_numpy(keep)], records.label_matrix(self._classes)[keep])

    def _has_an_answer(self, records: Records) -> np.ndarray:
        """Among several labels, none is an answer too. Where each image has one, none means unknown."""
        keep = (records.label_counts() > 0) | (not self._exclusive)
        self._note_left_out(keep, records, "label")
        return keep

    def _note_left_out(self, keep: np.ndarray, records: Records, what: str) -> None:
        if not keep.all():
            self.processes.warn(f"{np.sum(~keep)} images of {records.source} have no {what} and are left out.")

    def _about(self, images: int) -> Result:
        unreadable = self.val_features.unreadable
        return {"split": "val", "data": self.val.source, "images": images, "unreadable_images": unreadable}

    def _about_train(self) -> Result:
        return {
            "train_images": len(self._train_features.z),
            "unreadable_train_images": self._train_features.unreadable,
            "label_share": self.config.probe.label_share,
            "shots": self.config.probe.shots,
        }
