"""`vtssl export --int8` and `--dimensions`: fitted on the training data, and scored on the validation set."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vtssl.console import log
from vtssl.data.images.decoding import BadImage, decode
from vtssl.data.records import Records
from vtssl.data.sampling.portions import portion
from vtssl.data.sources.splits import Splits
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.errors import InputError, needs_extra
from vtssl.export.card import Smaller
from vtssl.export.dimensions import MOST_TO_FIT, fit_maps
from vtssl.export.graphs import describe_graphs, save_classifier
from vtssl.export.proof import Judge, Proof, embedded
from vtssl.network.loading import load
from vtssl.network.model import Model
from vtssl.network.teacher import TARGETS, cached_by_its_run, embedding_width, has_taught, teacher_parts
from vtssl.network.trainable import with_fewer_dimensions
from vtssl.runtime.kernels.precision import choose_precision
from vtssl.settings.config import Config
from vtssl.settings.costs import FEW_CAPTIONS
from vtssl.storage.runs import Run
from vtssl.tasks.captions import Captions
from vtssl.threads import batched

_TO_CALIBRATE, _IN_A_BATCH = 64, 4


class Shrinking:
    """Building it reads the data, so that a mistake there is reported before any long work."""

    def __init__(
        self, model: Model, run: Run, trained_on: TrainedOn, smaller: Smaller, overrides: Mapping[str, Any]
    ) -> None:
        if len(model.towers()) < 2:
            raise InputError("--int8 and --dimensions are scored by retrieval, so they need both towers.")
        width = embedding_width(model)
        if smaller.dimensions is not None and not 2 <= smaller.dimensions < width:
            raise InputError(f"--dimensions is {smaller.dimensions}, but must be from 2 to below the model's {width}.")
        self._model, self._run, self._smaller, self.trained_on = model, run, smaller, trained_on
        own = run.read_config() if run.description.exists() else Config.load("adapt")
        self._config, self._precision = own.for_evaluation(overrides), choose_precision("auto", model.device)
        self._splits = Splits(self._config.data, self._config.task.needs, trained_on=trained_on)
        if not (self._splits.has_train and (val := self._splits.scored("val")) and self._pairs(val.records)):
            raise InputError(
                "A smaller model is fitted on training pairs and scored on others, and there are none. "
                "Name them with --data.train, and perhaps --data.val."
            )
        self._train = self._pairs(self._splits.train) if smaller.is_asked_for else val.records
        if not self._train:
            raise Captions(self._config).why_unusable(self._splits.train)
        self._frozen = cached_by_its_run(model, run, self._precision)
        log.info("Scoring the full model on the validation set.")
        self._judge = Judge(model, self._pairs(val.records), self._frozen)

    def narrowed(self) -> Model:
        if self._smaller.dimensions is None:
            return self._model
        records = portion(self._train, MOST_TO_FIT, FEW_CAPTIONS)
        log.info(f"Fitting {self._smaller.dimensions} dimensions to {len(records):,} training images.")
        pairs = embedded(self._model, records, self._frozen, len(records))
        self.trained_on |= TrainedOn.of(records)
        maps = fit_maps(pairs, self._smaller.dimensions, self._model.log_temperature.exp().item())
        return with_fewer_dimensions(self._model, maps)

    def finish(self, exported: Model, folder: Path) -> Proof:
        """Once the graphs of `narrowed` are in the folder."""
        save_classifier(self._model, folder)  # A probe knows the full model, and its features have not changed.
        if self._smaller.int8:
            self._quantise(exported, folder)
        proof = self._judge.proof(folder, self._teacher())
        first, *_, last = proof.rows
        words = (
            f"On {proof.images:,} validation images, the export has a mean recall of {last.scores.score:.1%} and takes "
            f"{last.megabytes:,.0f} MB. {first.name.capitalize().partition(',')[0]} has {first.scores.score:.1%} and "
            f"takes {first.megabytes:,.0f} MB."
        )
        if proof.loss > 1:
            log.warning(f"{words} So it loses {proof.loss:.1f} points, give or take {proof.margin:.1f}.")
        else:
            log.info(words)
        return proof

    def _quantise(self, exported: Model, folder: Path) -> None:
        with needs_extra("onnx"):
            from vtssl.export.int8 import quantise
            from vtssl.inference.standalone import Encoder
        graphs, records, feeds = Encoder(folder), portion(self._train, _TO_CALIBRATE, 1), list[np.ndarray]()
        for row in range(len(records)):
            with suppress(BadImage):
                feeds.append(graphs.pixels(decode(records.image(row))))
        if not feeds:
            raise InputError(f"No image of {records.source} can be read. `vtssl check-data` says why.")
        # Half of the texts are cut short, as queries are.
        texts = [" ".join(text.split()[: 3 if n % 2 else None]) for n, text in enumerate(records.captions)]
        size = 1 if "patch" in graphs.preprocessing else _IN_A_BATCH
        batches = {
            "image": [{"pixels": np.stack(batch)} for batch in batched(feeds, size)],
            "text": [*map(graphs.tokens, batched(texts, _IN_A_BATCH))],
        }
        for side, own in batches.items():
            in_integers, in_float = quantise(folder / f"{side}.onnx", own)
            log.info(f"The {side} tower computes {in_integers} of its {in_integers + in_float} linear layers in int8.")
        describe_graphs(exported, folder, is_rounded=True)

    def _teacher(self) -> Any:
        """With what the student's run has cached of it. It may be gone, or have trained on since."""
        with suppress(InputError):
            if self._config.teacher and has_taught(teacher := load(self._config.teacher), self._model):
                parts = teacher_parts(teacher, self._config, self._run.cache(self._config), self._precision)
                return teacher, {side: parts[name] for side, name in TARGETS.items()}
        return None

    def _pairs(self, records: Records) -> Records:
        return Captions(self._config).select(records, lambda _: None)
