"""Finding an image by its caption, and a caption by its image."""

from typing import NamedTuple

import torch
from torch import Tensor

from vtssl.evaluation import bootstrap

RECALL_AT = (1, 5, 10)

_SCORES_AT_ONCE = 2**24


class Gallery(NamedTuple):
    """The captioned images of a split, and its distinct texts, as G(Z) at unit length."""

    rows: list[int]
    images: Tensor
    texts: list[str]
    text_features: Tensor
    pairs: Tensor
    ranks: dict[str, Tensor]


def score_retrieval(gallery: Gallery, seed: int) -> dict[str, float]:
    """The intervals draw the queries again, and keep the answers that they search among."""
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


def retrieval_ranks(images: Tensor, texts: Tensor, pairs: Tensor) -> dict[str, Tensor]:
    """For each query, how many wrong answers come before its first right one.

    `texts` are distinct. `pairs` is (captions, 2): the image and the text of each caption as it is listed.
    So all of an image's captions are right answers, and so are all images that share a caption.
    """
    return {
        "text_to_image": _ranks(texts, images, pairs.flip(1))[pairs[:, 1]],
        "image_to_text": _ranks(images, texts, pairs),
    }


def recalls(ranks: dict[str, Tensor]) -> dict[str, float]:
    return {f"{way}_r{k}": (found < k).double().mean().item() for way, found in ranks.items() for k in RECALL_AT}


def _ranks(queries: Tensor, answers: Tensor, pairs: Tensor) -> Tensor:
    size = max(1, _SCORES_AT_ONCE // len(answers))
    ranks = []
    for start in range(0, len(queries), size):
        scores = queries[start : start + size] @ answers.T
        query, answer = pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + size)].T
        right = torch.zeros_like(scores, dtype=torch.bool)
        right[query - start, answer] = True
        best = scores.masked_fill(~right, -torch.inf).amax(dim=1, keepdim=True)
        # A tie counts against the query, or a collapsed model would score perfectly.
        ranks.append(((scores >= best) & ~right).sum(dim=1))
    return torch.cat(ranks)
