"""Search: the images whose embeddings have the highest cosine with that of a text or of another image."""

from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image

from vtssl.data.images.decoding import ImageInput
from vtssl.errors import InputError
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import extract, finite
from vtssl.inference.gallery import Gallery, GalleryImage, Hit
from vtssl.inference.index import embedded, image_embeddings

_SAME = 0.999


def search_images(model: Embedder, gallery: Gallery, text: str | None, like: ImageInput | None, top: int) -> list[Hit]:
    """The best image of each of the `top` groups, best first, and never `like` itself. Ties keep their order."""
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"top is {top!r}, but must be a whole number of at least 1.")
    query = _query(model, text, like)
    if not gallery.images or (gallery.chosen is not None and not gallery.chosen.any()):
        return []
    scores = np.full(len(gallery.images), np.nan, np.float32)
    for rows, embeddings in image_embeddings(model, gallery, len(query)):
        # Not a matrix product, whose rounding depends on a row's place: equal embeddings should tie.
        scores[rows] = np.einsum("ij,j->i", embeddings, query).clip(-1, 1)
    if np.isnan(scores).all():
        raise gallery.none_readable()
    if like is not None:
        scores[_rows_of(like, gallery, scores)] = np.nan
    ranked = (-scores).argsort(kind="stable")[: np.sum(~np.isnan(scores))]
    firsts = np.sort(np.unique(gallery.groups()[ranked], return_index=True)[1])
    return [Hit(int(row), float(scores[row])) for row in ranked[firsts[:top]]]


def _rows_of(like: ImageInput, gallery: Gallery, scores: np.ndarray) -> list[int]:
    """By any path or link. A PIL image stands for the file that it was opened from too, unless it has been changed."""

    file: Any = getattr(like, "filename", like)

    def is_same(image: GalleryImage) -> bool:
        if isinstance(image, Image.Image) or image.size >= 0:
            return image is like
        with suppress(OSError, TypeError):
            return image.file().samefile(file)
        return False

    return [row for row in np.flatnonzero(scores > _SAME).tolist() if is_same(gallery.images[row])]


def _query(model: Embedder, text: str | None, like: ImageInput | None) -> np.ndarray:
    images = model.encoder("image")
    if (text is None) == (like is None):
        raise InputError("Search for either a text or, with like=, an image.")
    if like is not None:
        ((_, z),) = extract(images, [like])
        return embedded(model, z)[0]
    if not isinstance(text, str):
        raise InputError(f"The query is a {type(text).__name__}, not a text. To search for an image, pass it as like=.")
    if not text.strip():
        raise InputError("The text to search for is empty.")
    if "text" not in model.sides:
        raise InputError(
            "This model has no text tower, so it cannot search for a text. "
            "Search for an image, with --like FILE or, in Python, like=."
        )
    ((_, z),) = extract(model.encoder("text"), [text])
    return finite(model.project(z, "text"))[0]
