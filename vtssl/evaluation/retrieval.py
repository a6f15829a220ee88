"""Image-text retrieval: finding an image by its caption, and a caption by its image."""

import numpy as np
import torch
from torch import Tensor

from vtssl.errors import CannotScore
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.gallery import RetrievalSet, standard_ranks
from vtssl.storage.runs import Result

RECALL_AT = (1, 5, 10)
# Each caption is compared with each image, so the time grows with the square of their number.
MOST_IMAGES = 100_000


class Retrieval(Evaluation):
    title, baseline = "Retrieval", "Chance"
    metrics = {
        f"{way.lower().replace(' ', '_')}_r{k}": f"{way}, recall at {k}"
        for way in ("Text to image", "Image to text", "Standard text to image", "Standard image to text")
        for k in RECALL_AT
    } | {"mean_recall": "Mean of the standard recalls"}
    counts = (
        "Among {images:,} {split} images and their {captions:,} captions. "
        "Standard recalls are those of papers, in which equal captions are not merged."
    )
    headlines = {"text_to_image_r5": "of captions find their image among the first five"}
    folded = tuple(metrics)[:-1]

    def applies(self, context: Context) -> bool:
        return context.aligned and len(context.val.captions) > 0

    def run(self, context: Context) -> Result:
        if len(context.val) > MOST_IMAGES:
            raise CannotScore(
                f"{context.val.source} has {len(context.val):,} images, and retrieval ranks at most {MOST_IMAGES:,}. "
                f"Name a part of them with --data.{context.run.split}."
            )
        gallery = context.gallery
        scores = score_retrieval(gallery, context.val_groups[gallery.rows])
        return context.about(len(gallery.rows)) | {"captions": len(gallery.pairs)} | scores


def score_retrieval(gallery: RetrievalSet, groups: np.ndarray | None = None) -> Result:
    """Recalls, chance levels and intervals. The bootstrap resamples the queries, and keeps the answers."""
    images, pairs = len(gallery.rows), gallery.pairs
    standard = standard_ranks(gallery.images, gallery.text_features, pairs)
    ranks = gallery.ranks | {f"standard_{way}": found for way, found in standard.items()}
    statistics = {
        f"{way}_r{k}": bootstrap.mean(
            (found < k).numpy(), pairs[:, 0].numpy() if way.endswith("image") else slice(None)
        )
        for way, found in ranks.items()
        for k in RECALL_AT
    }
    six = [name for name in statistics if name.startswith("standard_")]
    statistics["mean_recall"] = lambda counts: sum(statistics[name](counts) for name in six) / len(six)
    texts_of_image, images_of_text = (side.bincount() for side in pairs.unique(dim=0).T)
    odds = {
        "text_to_image": (images_of_text[pairs[:, 1]], images),
        "image_to_text": (texts_of_image, len(gallery.texts)),
        "standard_text_to_image": (torch.ones(1), images),
        "standard_image_to_text": (pairs[:, 0].bincount(), len(pairs)),
    }
    chance = {f"baseline_{way}_r{k}": chance_recall(*odds[way], k) for way in odds for k in RECALL_AT}
    chance["baseline_mean_recall"] = sum(chance[f"baseline_{name}"] for name in six) / len(six)
    return bootstrap.with_intervals(statistics, images if groups is None else groups) | chance


def chance_recall(right: Tensor, answers: int, k: int) -> float:
    """The recall of a random order, for queries that each have `right` of the answers."""
    left = answers - torch.arange(min(k, answers), dtype=torch.float64)
    return 1 - (1 - right[:, None] / left).clamp(min=0).prod(dim=1).mean().item()
