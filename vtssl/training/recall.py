"""Retrieval on the validation set during training, through the caches of whatever is frozen."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.data.records import Records
from vtssl.evaluation.features import image_encoder, images_of
from vtssl.evaluation.gallery import Pairing, standard_ranks
from vtssl.evaluation.retrieval import RECALL_AT
from vtssl.inference.extraction import Extracted, extract, extract_texts, in_order, joined
from vtssl.network.cached import CachedTower
from vtssl.network.embedder import encoder_of
from vtssl.network.model import Model
from vtssl.runtime.distributed import Processes
from vtssl.seeds import stable_hash


class Scores(NamedTuple):
    """What a validation found. Higher is better."""

    score: float
    by_image: Tensor
    """Values whose mean is `score`, from which its noise is estimated. Empty if there are none."""
    metrics: dict[str, float]


class PairFeatures(NamedTuple):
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

    def features(self, stopping: Callable[[], bool] = bool) -> PairFeatures | None:
        model, cached, processes = self._model, self._frozen, self._processes

        def whole(blocks: Iterable[Extracted]) -> list[Extracted] | None:
            taken = []
            for block in blocks:
                if stopping():
                    return None
                taken.append(block)
            return taken

        encoder = image_encoder(model, cached.get("image"))
        if (blocks := whole(extract(encoder, images_of(self._records), lambda *_: None, processes))) is None:
            return None
        readable, images = joined(blocks, len(self._records))
        records = self._records.select(np.isin(np.arange(len(self._records)), readable))
        rows, texts, pairs = Pairing.of(records, model.needed_text_tower().tokenizer)
        encoder = cached["text"].encoder() if "text" in cached else encoder_of(model, "text", mapped=False)
        if (blocks := whole(extract_texts(encoder, texts, processes))) is None:
            return None
        x = torch.from_numpy(images[rows]).view(-1, model.tower("image").width)
        return PairFeatures(
            x, torch.from_numpy(in_order(blocks, len(texts))).view(-1, model.tower("text").width), pairs
        )
