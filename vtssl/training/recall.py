"""Retrieval on the validation set during training, through the caches of whatever is frozen."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.data.records import Records
from vtssl.data.sampling.portions import portion
from vtssl.evaluation.bootstrap import groups_of
from vtssl.evaluation.features import image_encoder, images_of
from vtssl.evaluation.gallery import Pairing, standard_ranks
from vtssl.evaluation.retrieval import RECALL_AT
from vtssl.inference.extraction import Extracted, extract, extract_texts, in_order, joined
from vtssl.network.cached import CachedTower
from vtssl.network.embedder import encoder_of
from vtssl.network.model import Model
from vtssl.network.trainable import calibrate_bias
from vtssl.runtime.distributed import Processes

# The most validation images that choose a model, and that choose among the many variants of a fit.
MOST_TO_CHOOSE_BY, MOST_TO_FIT_BY = 5000, 2000


class Scores(NamedTuple):
    """What a validation found. Higher is better."""

    score: float
    by_group: Tensor
    """Independent values whose mean is `score`, from which its noise is estimated. Empty if there are none."""
    metrics: dict[str, float]


class PairFeatures(NamedTuple):
    """The towers' outputs for the distinct readable images and the distinct captions, and the two rows of each pair."""

    images: Tensor
    texts: Tensor
    pairs: Tensor
    groups: Tensor
    """The group of each image, counted from 0."""
    records: Records
    """Their captions are the pairs, in order."""
    rows: Sequence[int] = ()
    """The record of each image."""

    def of_images(self, keep: Tensor) -> Self:
        """Only the images where the mask `keep` is true, with their pairs, for scoring."""
        image_of, text_of = self.pairs[keep[self.pairs[:, 0]]].T
        texts, text_of = text_of.unique(return_inverse=True)
        pairs = torch.stack([keep.cumsum(0)[image_of] - 1, text_of], dim=1)
        groups = self.groups[keep].unique(return_inverse=True)[1]
        return self._replace(images=self.images[keep], texts=self.texts[texts], pairs=pairs, groups=groups)

    def grouped(self, by_image: Tensor, metric: str) -> Scores:
        """The mean of a value for each image. A group answers for its images, which succeed and fail together."""
        score, sums = by_image.mean().item(), self.groups.bincount(by_image)
        return Scores(score, sums * (len(sums) / len(by_image)), {metric: score})

    def scored(self, images: Tensor, texts: Tensor) -> Scores:
        """The standard recalls of these features' projections."""
        if not (len(images) and images.isfinite().all() and texts.isfinite().all()):
            return Scores(0.0, torch.zeros(len(self.groups.unique()), dtype=torch.float64), {"mean_recall": 0.0})
        ranks = standard_ranks(F.normalize(images.float()), F.normalize(texts.float()), self.pairs)
        to_image, to_text = ((found[:, None] < torch.tensor(RECALL_AT)).double() for found in ranks.values())
        metrics = {
            f"standard_{way}_r{k}": recall
            for way, hits in zip(ranks, (to_image, to_text), strict=True)
            for k, recall in zip(RECALL_AT, hits.mean(dim=0).tolist(), strict=True)
        }
        # An image answers for its captions.
        captions = self.pairs[:, 0].bincount(to_image.mean(dim=1)) * len(images) / len(self.pairs)
        found = self.grouped((captions + to_text.mean(dim=1)) / 2, "mean_recall")
        return found._replace(metrics=found.metrics | metrics)


class Recall:
    """Scores the model as it is now. Every process must call it, and all get the same result."""

    metric = "mean_recall"

    def __init__(
        self, model: Model, records: Records, frozen: Mapping[str, CachedTower], processes: Processes, most: int
    ) -> None:
        """It scores no more than `most` of the `records`, since ranking takes the square of their number."""
        self.model, self._records = model, portion(records, most)
        self._frozen, self._processes = frozen, processes

    def __call__(self, stopping: Callable[[], bool] = bool, is_trained: bool = False) -> Scores | None:
        """None if `stopping` said to give up. If the model `is_trained`, its bias is set to suit its new scores."""
        if (features := self.features(stopping)) is None:
            return None
        images, texts = self._projected(features)
        if is_trained:
            calibrate_bias(self.model, images, texts)
        return features.scored(images, texts)

    def all_features(self) -> PairFeatures:
        features = self.features()
        assert features is not None
        return features

    def embedded(self) -> PairFeatures:
        """With the heads' outputs in place of the towers'."""
        images, texts = self._projected(features := self.all_features())
        return features._replace(images=images.float(), texts=texts.float())

    def _projected(self, features: PairFeatures) -> tuple[Tensor, Tensor]:
        model = self.model
        with model.inferring():
            images, texts = (side.to(model.log_temperature) for side in features[:2])
            x, s = model.projection("image")(images), model.projection("text")(model.text_map(texts))
        return x.cpu(), s.cpu()

    def features(self, stopping: Callable[[], bool] = bool) -> PairFeatures | None:
        model, cached, processes = self.model, self._frozen, self._processes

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
        s = torch.from_numpy(in_order(blocks, len(texts))).view(-1, model.tower("text").width)
        groups = torch.from_numpy(np.unique(groups_of(records)[rows], return_inverse=True)[1])
        return PairFeatures(x, s, pairs, groups, records, rows)
