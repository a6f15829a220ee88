"""Image-text retrieval: finding an image by its caption, and a caption by its image."""

import torch
from torch import Tensor

from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.gallery import Gallery
from vtssl.runs import Result

RECALL_AT = (1, 5, 10)


class Retrieval(Evaluation):
    title, baseline = "Retrieval", "Chance"
    metrics = {
        f"{way.lower().replace(' ', '_')}_r{k}": f"{way}, recall at {k}"
        for way in ("Text to image", "Image to text")
        for k in RECALL_AT
    }
    counts = "Among {images:,} validation images and their {captions:,} captions."
    headlines = {"text_to_image_r5": "of captions find their image among the first five"}

    def applies(self, context: Context) -> bool:
        return context.aligned and len(context.val.captions) > 0

    def run(self, context: Context) -> Result:
        gallery = context.gallery
        scores = score_retrieval(gallery, context.config.seed)
        return context.about(len(gallery.rows)) | {"captions": len(gallery.pairs)} | scores


def score_retrieval(gallery: Gallery, seed: int) -> dict[str, float]:
    """Recalls, chance levels and intervals. The bootstrap resamples the queries, and keeps the answers."""
    images, pairs = len(gallery.rows), gallery.pairs
    image_of = {"text_to_image": pairs[:, 0].numpy(), "image_to_text": torch.arange(images).numpy()}
    statistics = {
        f"{way}_r{k}": bootstrap.mean((found < k).numpy(), image_of[way])
        for way, found in gallery.ranks.items()
        for k in RECALL_AT
    }
    texts_of_image, images_of_text = (side.bincount() for side in pairs.unique(dim=0).T)
    odds = {
        "text_to_image": (images_of_text[pairs[:, 1]], images),
        "image_to_text": (texts_of_image, len(gallery.texts)),
    }
    chance = {f"baseline_{way}_r{k}": _chance(*odds[way], k) for way in odds for k in RECALL_AT}
    return recalls(gallery.ranks) | bootstrap.intervals(statistics, images, seed) | chance


def _chance(right: Tensor, answers: int, k: int) -> float:
    """The recall of a random order, for queries that each have `right` of the answers."""
    left = answers - torch.arange(min(k, answers), dtype=torch.float64)
    return 1 - (1 - right[:, None] / left).clamp(min=0).prod(dim=1).mean().item()


def recalls(ranks: dict[str, Tensor]) -> dict[str, float]:
    return {f"{way}_r{k}": (found < k).double().mean().item() for way, found in ranks.items() for k in RECALL_AT}
