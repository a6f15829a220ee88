"""Search: the images whose embeddings have the highest cosine with that of a text or of another image."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from vtssl.data.images.decoding import ImageInput
from vtssl.data.sources.scratch import cache_folder
from vtssl.errors import InputError
from vtssl.inference.encoding import encode_rows, finite
from vtssl.inference.gallery import Gallery, Hit
from vtssl.inference.index import Index, dot_products
from vtssl.inference.keys import image_keys, model_key, unchecked_keys

if TYPE_CHECKING:
    from vtssl.network.model import Model


def search_images(model: Model, gallery: Gallery, text: str | None, like: ImageInput | None, top: int) -> list[Hit]:
    """The `top` rows of the gallery, best first. Those with equal scores keep their order."""
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"top is {top!r}, but must be a whole number of at least 1.")
    query = _query(model, text, like).numpy()
    if not gallery.images:
        return []
    scores = _scores(model, gallery, query).clip(-1, 1)
    if not len(readable := np.flatnonzero(~np.isnan(scores))):
        raise gallery.none_readable()
    return [Hit(int(row), float(scores[row])) for row in readable[(-scores[readable]).argsort(kind="stable")[:top]]]


def open_index(model: Model, width: int) -> Index:
    head = None if model.text_tower is None else model.projection("image")
    return Index(cache_folder() / "search" / f"{model_key(model.needed_image_tower(), head)}.checked", width)


def _query(model: Model, text: str | None, like: ImageInput | None) -> Tensor:
    model.needed_image_tower()
    if (text is None) == (like is None):
        raise InputError("Search for either a text or, with like=, an image.")
    if like is not None:
        return finite(_embeddings(model, model.encode_images([like])))[0]
    if not isinstance(text, str):
        raise InputError(f"The query is a {type(text).__name__}, not a text. To search for an image, pass it as like=.")
    if not text.strip():
        raise InputError("The text to search for is empty.")
    if model.text_tower is None:
        raise InputError(
            "This model has no text tower, so it cannot search for a text. "
            "Search for an image, with --like FILE or, in Python, like=."
        )
    return finite(model.encode_texts([text], projected=True))[0]


def _embeddings(model: Model, z: Tensor) -> Tensor:
    # With no text tower there is no shared space, and the head G may never have been trained.
    return F.normalize(z, dim=1) if model.text_tower is None else model.project(z, "image")


def _scores(model: Model, gallery: Gallery, query: np.ndarray) -> np.ndarray:
    """Each image's score, or NaN if it cannot be read. Encodes and adds those of which the index has no sound row."""
    index, keys = open_index(model, len(query)), image_keys(gallery.images)
    scores = index.scores(index.rows(keys), query)
    if len(unchecked := index.unchecked()):
        missing = np.flatnonzero(np.isnan(scores))
        earlier = unchecked_keys([gallery.images[row] for row in missing], unchecked.written())
        scores[missing] = unchecked.scores(unchecked.rows(earlier), query)
    if len(missing := np.flatnonzero(np.isnan(scores))):
        with index.turn(keys):
            scores[missing] = index.scores(index.rows(keys[missing]), query)
            for rows, z in encode_rows(model, gallery, np.flatnonzero(np.isnan(scores)).tolist()):
                index.append(keys[rows], embeddings := _embeddings(model, z).numpy())
                scores[rows] = dot_products(embeddings, query)
    return scores
