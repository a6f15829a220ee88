"""The images and captions that retrieval searches among, and the rank of each right answer."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.evaluation.features import Features, text_features
from vtssl.network.model import Model
from vtssl.network.towers.tokenizer import Tokenizer, token_keys
from vtssl.runtime.distributed import Processes
from vtssl.threads import batched

_SCORES_AT_ONCE = 2**24


class Pairing(NamedTuple):
    """Which image goes with which text. Copies of an image are one image, and texts with the same tokens one text."""

    rows: list[int]
    """The record of each distinct image that has a caption."""
    texts: list[str]
    pairs: Tensor
    """(captions, 2): the image and the text of each caption as it is listed."""

    @classmethod
    def of(cls, records: Records, tokenize: Tokenizer) -> Self:
        spellings = list(dict.fromkeys(records.captions))
        keys = (key for texts in batched(spellings, 1024) for key in token_keys(tokenize(texts)))
        found: dict[int, tuple[int, str]] = {}
        number = {text: found.setdefault(key, (len(found), text))[0] for text, key in zip(spellings, keys, strict=True)}
        rows, image_of = np.unique(records.first_copies().repeat(records.caption_counts()), return_inverse=True)
        text_of = np.fromiter(map(number.get, records.captions), np.int64, len(image_of))
        pairs = torch.from_numpy(np.stack([image_of, text_of], axis=1))
        return cls(rows.tolist(), [text for _, text in found.values()], pairs)


class RetrievalSet(NamedTuple):
    """The distinct captioned images of a split and its distinct texts, both projected to unit length."""

    rows: list[int]
    images: Tensor
    texts: list[str]
    text_features: Tensor
    pairs: Tensor
    ranks: dict[str, Tensor]

    @classmethod
    def of(cls, model: Model, features: Features, processes: Processes) -> Self:
        records, z, _ = features
        if not records.having(records.caption_counts() > 0, "caption", processes.warn):
            raise InputError(f"No image of {records.source} that has a caption could be read.")
        rows, texts, pairs = Pairing.of(records, model.needed_text_tower().tokenizer)
        if len(texts) == 1 < len(rows):
            processes.warn(f"The text tower reads all captions of {records.source} alike, so recall says nothing.")
        images, encoded = model.project(z[rows], "image"), model.project(text_features(model, texts, processes), "text")
        return cls(rows, images, texts, encoded, pairs, retrieval_ranks(images, encoded, pairs))

    def best_images(self) -> Tensor:
        """The image that each text finds first."""
        blocks = self.text_features.split(max(1, _SCORES_AT_ONCE // len(self.images)))
        return torch.cat([(block @ self.images.T).argmax(dim=1) for block in blocks])


def retrieval_ranks(images: Tensor, texts: Tensor, pairs: Tensor) -> dict[str, Tensor]:
    """For each query, how many wrong answers come before its first right one.

    `texts` are distinct. `pairs` is (captions, 2): the image and the text of each caption as it is listed.
    So all of an image's captions are right answers, and so are all images that share a caption.
    """
    return {
        "text_to_image": _ranks(texts, images, pairs.flip(1))[pairs[:, 1]],
        "image_to_text": _ranks(images, texts, pairs),
    }


def standard_ranks(images: Tensor, texts: Tensor, pairs: Tensor) -> dict[str, Tensor]:
    """The same as papers count it: each caption is a query and an answer of its own, and belongs to one image."""
    captions, own = texts[pairs[:, 1]], torch.stack([pairs[:, 0], torch.arange(len(pairs))], dim=1)
    return {
        "text_to_image": _ranks(captions, images, own.flip(1), ties_in_order=True),
        "image_to_text": _ranks(images, captions, own, ties_in_order=True),
    }


def _ranks(queries: Tensor, answers: Tensor, pairs: Tensor, ties_in_order: bool = False) -> Tensor:
    size = max(1, _SCORES_AT_ONCE // len(answers))
    ranks: list[Any] = []
    for start in range(0, len(queries), size):
        scores = (queries[start : start + size] @ answers.T).numpy()
        query, answer = (pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + size)].numpy() - [start, 0]).T
        best, place = np.full(len(scores), -np.inf, scores.dtype), np.full(len(scores), len(answers))
        np.maximum.at(best, query, scores[query, answer])
        is_best = scores[query, answer] == best[query]
        np.minimum.at(place, query[is_best], answer[is_best])
        scores[query, answer] = -np.inf
        # Ties must not all go to the query, or a collapsed model would score perfectly.
        ends = place if ties_in_order else np.full_like(place, len(answers))
        rows = zip(scores, best, ends, strict=True)
        ranks += [np.count_nonzero(row[:end] >= own) + np.count_nonzero(row[end:] > own) for row, own, end in rows]
    return torch.tensor(ranks, dtype=torch.long)
