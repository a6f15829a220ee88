"""Retrieval on the validation set during training, through the caches of whatever is frozen."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.data.images.decoding import BadImage
from vtssl.data.records import Records
from vtssl.runtime.distributed import Processes
from vtssl.evaluation.gallery import standard_ranks
from vtssl.evaluation.pairing import Pairing
from vtssl.evaluation.retrieval import RECALL_AT
from vtssl.network.cached import CachedTower
from vtssl.evaluation.features import encode_readable
from vtssl.network.model import Model
from vtssl.seeds import stable_hash
from vtssl.threads import batched
from vtssl.network.towers.base import AT_ONCE


class Scores(NamedTuple):
    """What a validation found. Higher is better."""

    score: float
    by_image: Tensor
    """Values whose mean is `score`, from which its noise is estimated. Empty if there are none."""
    metrics: dict[str, float]


class Features(NamedTuple):
    """The towers' outputs for the distinct readable images and the distinct captions, and the two rows of each pair."""

    images: Tensor
    texts: Tensor
    pairs: Tensor

    def scored(self, images: Tensor, texts: Tensor) -> Scores:
        """The standard recalls of these features' projections."""
        if not (len(images) and images.isfinite().all() and texts.isfinite().all()):
            return Scores(0.0, torch.zeros(len(images), dtype=torch.float64), {"mean_recall": 0.0})
        ranks = standard_ranks(F.normalize(images.float()), F.normalize(texts.float()), self.pairs)
        to_image, to_text = ((found[:, None] < torch.tensor(RECALL_AT)).double() for found in ranks.values())
        metrics = {
            f"standard_{way}_r{k}": recall
            for way, hits in zip(ranks, (to_image, to_text), strict=True)
            for k, recall in zip(RECALL_AT, hits.mean(dim=0).tolist(), strict=True)
        }
        # An image answers for its captions, since those of one image succeed and fail together.
        captions = self.pairs[:, 0].bincount(to_image.mean(dim=1)) * len(images) / len(self.pairs)
        by_image = (captions + to_text.mean(dim=1)) / 2
        return Scores(by_image.mean().item(), by_image, {"mean_recall": by_image.mean().item()} | metrics)


class Recall:
    """Scores the model as it is now. Every process must call it, and all get the same result."""

    def __init__(
        self, model: Model, records: Records, frozen: Mapping[str, CachedTower], processes: Processes, most: int
    ) -> None:
        """It scores no more than `most` of the `records`, since ranking takes the square of their number."""
        names = (stable_hash("recall", name) for name in records.names)
        places = np.fromiter(names, np.int64, len(records)).argsort(kind="stable").argsort()
        self._model, self._records = model, records.select(places < most)
        self._frozen, self._processes = frozen, processes

    def __call__(self, stopping: Callable[[], bool] = bool) -> Scores | None:
        """None if `stopping` said to give up."""
        if (features := self.features(stopping)) is None:
            return None
        model = self._model
        with model.inferring():
            images, texts = (side.to(model.log_temperature) for side in features[:2])
            x, s = model.projection("image")(images), model.projection("text")(model.text_map(texts))
        return features.scored(x.cpu(), s.cpu())

    def features(self, stopping: Callable[[], bool] = bool) -> Features | None:
        images = self._encoded("image", self._images, range(len(self._records)), stopping)
        if images is None:
            return None
        readable = images[:, -1] > 0
        rows, texts, pairs = Pairing.of(
            self._records.select(readable.numpy()), self._model.needed_text_tower().tokenizer
        )
        encoded = self._encoded("text", self._captions, texts, stopping)
        return None if encoded is None else Features(images[readable][rows, :-1], encoded[:, :-1], pairs)

    def _encoded(
        self, side: str, encode: Callable[[Any], list[Tensor | BadImage]], items: Sequence[Any], stopping: Any
    ) -> Tensor | None:
        """A row for each item, whose last column says whether it could be read."""
        processes, parts, width = self._processes, [], self._model.tower(side).width
        for block in batched(items, 2 * AT_ONCE[side] * processes.count):
            if stopping():
                return None
            share = processes.share(len(block))
            mine = torch.zeros(len(share), width + 1)
            for row, z in zip(mine, encode(block[share.start : share.stop]) if share else (), strict=True):
                if not isinstance(z, BadImage):
                    row[:-1], row[-1] = z, 1
            parts.append(processes.gather(mine.to(self._model.device), len(block)).cpu())
        return torch.cat(parts) if parts else torch.zeros(0, width + 1)

    def _images(self, rows: list[int]) -> list[Tensor | BadImage]:
        return list(encode_readable(self._model, map(self._records.image, rows), self._frozen.get("image")))

    def _captions(self, texts: list[str]) -> list[Tensor | BadImage]:
        tower, cached = self._model.needed_text_tower(), self._frozen.get("text")
        inputs = cached([cached.cache.text(text) for text in texts]) if cached else tower.tokenizer(texts)
        with self._model.inferring():
            return list(tower.features(inputs).float().cpu())
