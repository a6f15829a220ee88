"""A model's results on a data set, as the flat dictionaries that go into eval/."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vtssl.data.records import Records
from vtssl.data.sources.splits import Shots, Splits
from vtssl.data.usable import with_text
from vtssl.distributed import Processes
from vtssl.errors import InputError
from vtssl.evaluation import classification
from vtssl.evaluation.bias import score_bias
from vtssl.evaluation.classification import Labelled
from vtssl.evaluation.cloze import score_cloze
from vtssl.evaluation.information import InformationEstimator
from vtssl.evaluation.pretext import score_pretext
from vtssl.evaluation.probe import CannotFit, fit_probe
from vtssl.evaluation.retrieval import Gallery, retrieval_ranks, score_retrieval
from vtssl.features.cached_tower import CachedTower
from vtssl.features.extraction import Features, image_features, record_text_features, text_features
from vtssl.model import Model
from vtssl.runs import Result
from vtssl.settings.config import Config
from vtssl.tasks import PAIRS
from vtssl.tasks.labels import Labels
from vtssl.tasks.language import LanguageModel


@dataclass
class Evaluator:
    """Encodes each split once. Every process computes every result, so that none waits and times out."""

    model: Model
    cached: CachedTower | None
    """The image tower, unless it is the text tower that is evaluated."""
    config: Config
    tuned_share: float
    """The probe.label_share of the run's training."""
    source: Splits
    processes: Processes

    @cached_property
    def has_data(self) -> bool:
        """Blanks and words need none, so for them the training data may be gone."""
        try:
            return self.source.val is not None
        except InputError as error:
            if not (self.config.probe.blanks or self.config.probe.words):
                raise
            self.processes.warn(f"{error} Only blanks and words are scored.")
            return False

    @cached_property
    def held_out(self) -> Records:
        if self.source.val is None:
            raise InputError(
                "There is no validation set. Name one with --data.val, or train with a higher data.val_share."
            )
        return self.source.val

    @cached_property
    def splits(self) -> Splits | Shots:
        return Shots(self.held_out, self.config.probe.shots) if self.config.probe.shots else self.source

    @cached_property
    def val(self) -> Records:
        """The records that are scored."""
        return self.splits.val or self.held_out

    def possible(self) -> dict[str, Callable[[], Result]]:
        """The evaluations that the run and the data allow, under the names of their files."""
        probe = self.config.probe
        if probe.blanks and not isinstance(self.model.task, LanguageModel):
            raise InputError("probe.blanks needs a language model: a run of --config mlm or causal-lm.")
        allowed = {"blanks": bool(probe.blanks), "lean": bool(probe.words)}
        if self.has_data or not any(allowed.values()):
            allowed |= self._allowed_by_data()
        return {name: getattr(self, name) for name, allows in allowed.items() if allows}

    def _allowed_by_data(self) -> dict[str, bool]:
        task, pairs = self.model.task, self.config.has_captions and self.cached is not None
        has_pretext = task is not None and not isinstance(task, Labels)
        labelled = bool(self.val.label_counts().any())
        can_fit = labelled and bool(self.splits.train.label_counts().any())
        return {
            "retrieval": pairs and len(self.val.captions) > 0,
            "zero_shot": pairs and labelled and len(self._classes) > 1 and not all(map(str.isdigit, self._classes)),
            "pretext": has_pretext and len(PAIRS[self.config.data.pairs].usable(self.held_out, lambda _: None)) > 0,
            "finetuned": can_fit and isinstance(task, Labels) and set(self.splits.train.classes) <= set(task.classes),
            "neighbours": can_fit,
            "linear": can_fit,
        }

    def linear(self) -> Result:
        train, val = self._labelled_train, self._scored_val()
        z, labels = train.z.to(self.model.device), torch.from_numpy(train.labels)
        probe = fit_probe(
            z, labels, self._exclusive, self.config.probe.penalty, self.config.seed, self.processes.is_main
        )
        return self._score(probe(val.z), train.labels) | self._about_train() | {"penalty": probe.penalty}

    def finetuned(self) -> Result:
        """With the probe's metrics, on the probe's validation set."""
        own, columns = self.model.classes, {name: column for column, name in enumerate(self._classes)}
        with self.model.inferring():
            logits = cast(Labels, self.model.task).linear(self._scored_val().z.to(self.model.device)).cpu()
        # A class that the model lacks is never predicted.
        placed = torch.full((len(logits), len(columns)), min(logits.min().item(), 0) - 1)
        shared = [column for column, name in enumerate(own) if name in columns]
        placed[:, [columns[own[column]] for column in shared]] = logits[:, shared]
        return self._score(placed, self._train.label_matrix(self._classes)) | {"label_share": self.tuned_share}

    def neighbours(self) -> Result:
        scores = classification.score_neighbours(self._labelled_train, self._labelled_val, self.config.seed)
        return self._about(len(self._labelled_val.z)) | self._about_train() | scores

    def pretext(self) -> Result:
        train = None if self.cached else self.source.train
        return score_pretext(self.model, self.config, train, self.held_out, self.processes)

    def blanks(self) -> Result:
        return score_cloze(self.model, self.config, self.processes.is_main)

    def lean(self) -> Result:
        return score_bias(self.model, self.config.probe)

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
        return InformationEstimator(self.config, self.held_out, self.processes)(self.model, self.cached)

    @cached_property
    def val_features(self) -> Features:
        return self._features(self.val)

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
            self.processes.warn(f"{len(unseen)} classes, such as {unseen[0]!r}, are in no training example.")
        return classes

    @cached_property
    def _exclusive(self) -> bool:
        return not (self.splits.train.multi_label or self.val.multi_label)

    @cached_property
    def _train(self) -> Records:
        self.splits.warn_of_overlap(self.processes.warn)
        train = self.splits.train if self.cached else with_text(self.splits.train, self.processes.warn)
        train = train.select(self._has_an_answer(train))
        labels, share = train.label_matrix(self._classes), self.config.probe.label_share
        return train.select(classification.labelled_share(labels, share, self.config.seed))

    @cached_property
    def _train_features(self) -> Features:
        return self._features(self._train)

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

    @property
    def _unit(self) -> str:
        return "images" if self.cached else "texts"

    def _features(self, records: Records) -> Features:
        if self.cached is None:
            return record_text_features(self.model, records, self.processes)
        return image_features(self.model, self.cached, records, self.processes, self.config.data.max_bad_share)

    def _scored_val(self) -> Labelled:
        if self._labelled_val.labels.all() or not self._labelled_val.labels.any():
            raise CannotFit(f"The labels of {self.val.source} do not vary, so nothing can be scored on them.")
        return self._labelled_val

    def _score(self, logits: Tensor, train_labels: np.ndarray) -> Result:
        truth, seed = self._labelled_val.labels, self.config.seed
        scores = classification.score_logits(logits.numpy(), truth, train_labels, self._classes, self._exclusive, seed)
        return self._about(len(truth)) | scores

    def _has_an_answer(self, records: Records) -> np.ndarray:
        keep = records.answered(not self._exclusive)
        self._note_left_out(keep, records, "label")
        return keep

    def _note_left_out(self, keep: np.ndarray, records: Records, what: str) -> None:
        if not keep.all():
            self.processes.warn(f"{np.sum(~keep)} {self._unit} of {records.source} have no {what} and are left out.")

    def _about(self, count: int) -> Result:
        unreadable = self.val_features.unreadable
        return {"split": "val", "data": self.val.source, self._unit: count, f"unreadable_{self._unit}": unreadable}

    def _about_train(self) -> Result:
        return {
            f"train_{self._unit}": len(self._train_features.z),
            f"unreadable_train_{self._unit}": self._train_features.unreadable,
            "label_share": self.config.probe.label_share,
            "shots": self.config.probe.shots,
        }
