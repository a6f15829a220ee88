"""Finding an image by its caption, and a caption by its image."""

import torch
from torch import Tensor

RECALL_AT = (1, 5, 10)

_SCORES_AT_ONCE = 2**24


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
