"""Search: the images whose embeddings have the highest cosine with that of a text or of another image."""

from numbers import Integral

import numpy as np

from vtssl.data.images.decoding import ImageInput
from vtssl.errors import InputError
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import extract, finite
from vtssl.inference.gallery import Gallery, Hit
from vtssl.inference.index import embedded, image_embeddings


def search_images(model: Embedder, gallery: Gallery, text: str | None, like: ImageInput | None, top: int) -> list[Hit]:
    """The `top` rows of the gallery, best first. Those with equal scores keep their order."""
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"top is {top!r}, but must be a whole number of at least 1.")
    query = _query(model, text, like)
    if not gallery.images:
        return []
    scores = np.full(len(gallery.images), np.nan, np.float32)
    for rows, embeddings in image_embeddings(model, gallery, len(query)):
        # Not a matrix product, whose rounding depends on a row's place: equal embeddings should tie.
        scores[rows] = np.einsum("ij,j->i", embeddings, query).clip(-1, 1)
    if not len(readable := np.flatnonzero(~np.isnan(scores))):
        raise gallery.none_readable()
    return [Hit(int(row), float(scores[row])) for row in readable[(-scores[readable]).argsort(kind="stable")[:top]]]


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
