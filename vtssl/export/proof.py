"""What a smaller model costs: its recall, size and speed, beside those of the model that it was made from."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.evaluation.gallery import Pairing
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import extract, extract_texts, in_order
from vtssl.inference.onnx_model import OnnxEmbedder
from vtssl.network.cached import CachedTower
from vtssl.network.model import Model
from vtssl.runtime.distributed import ALONE
from vtssl.training.recall import PairFeatures, Recall, Scores

MOST_TO_SCORE = 1000
_IMAGES_TIMED, _QUERIES_TIMED, _TRIES = 8, 5, 2


class Measured(NamedTuple):
    name: str
    scores: Scores
    dimensions: int
    megabytes: float
    images_a_second: float
    query_milliseconds: float


class Proof(NamedTuple):
    rows: list[Measured]
    """From the full model to the export."""
    images: int

    @property
    def loss(self) -> float:
        """In points of mean recall."""
        return 100 * (self.rows[0].scores.score - self.rows[-1].scores.score)

    @property
    def margin(self) -> float:
        """Half of the loss's 95% interval, from the differences in each group."""
        differences = self.rows[0].scores.by_group - self.rows[-1].scores.by_group
        return 196 * differences.std().nan_to_num().item() / math.sqrt(len(differences))

    @property
    def machine(self) -> str:
        return f"a CPU with {torch.backends.cpu.get_cpu_capability()} and a thread count of {torch.get_num_threads()}"


class Judge:
    """Scores models on one part of a validation set. `frozen` has what each has cached of it."""

    def __init__(self, model: Model, records: Records, frozen: Mapping[str, CachedTower]) -> None:
        self._model, self._val = model, embedded(model, records, frozen, MOST_TO_SCORE)
        if len(self._val.images) < 2:
            raise InputError(f"{records.source} has fewer than two images that can be read. Check --data.val.")
        self._texts = Pairing.of(self._val.records, model.needed_text_tower().tokenizer)[1]
        self._images = [self._val.records.image(row) for row in self._val.rows]

    def proof(self, folder: Path, teacher: tuple[Model, Mapping[str, CachedTower]] | None) -> Proof:
        rows = [self._of_torch("the run, in PyTorch", self._model, self._val)]
        if teacher:
            theirs = embedded(teacher[0], self._val.records, teacher[1], MOST_TO_SCORE)
            rows.insert(0, self._of_torch("its teacher, in PyTorch", teacher[0], theirs))
        export, count = OnnxEmbedder(folder), len(self._images)
        x = in_order(extract(export.encoder("image"), self._images, title="Scoring the export", total=count), count)
        s = in_order(extract_texts(export.encoder("text"), self._texts, title="Encoding captions"), len(self._texts))
        images, texts = (torch.from_numpy(export.project(z, side)) for z, side in ((x, "image"), (s, "text")))
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
        rows.append(
            Measured("this export", self._val.scored(images, texts), texts.shape[1], size, *self._speed(export))
        )
        return Proof(rows, count)

    def _of_torch(self, name: str, model: Model, val: PairFeatures) -> Measured:
        size, speed = sum(weight.nbytes for weight in model.parameters()) / 1e6, self._speed(model.embedder())
        return Measured(name, val.scored(val.images, val.texts), val.images.shape[1], size, *speed)

    def _speed(self, model: Embedder) -> tuple[float, float]:
        """Images go in a batch, and queries one at a time. Reading and resizing a file are left out."""
        images, texts = model.encoder("image"), model.encoder("text")
        assert images.prepare
        pixels, queries = [*map(images.prepare, self._images[:_IMAGES_TIMED])], self._texts[:_QUERIES_TIMED]
        each = [_seconds(texts.encode, [query]) for query in queries]
        return len(pixels) / _seconds(images.encode, pixels), 1000 * float(np.median(each))


def embedded(model: Model, records: Records, frozen: Mapping[str, CachedTower], most: int) -> PairFeatures:
    return Recall(model, records, frozen, ALONE, most).embedded()


def _seconds(encode: Callable[[list[Any]], object], inputs: list[Any]) -> float:
    """The least of a few tries, since the first warms up."""
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        encode(inputs)
        times.append(time.perf_counter() - started)
    return min(times)
