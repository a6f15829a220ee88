"""Search: the images whose embeddings have the highest cosine with that of a text or of another image."""

from numbers import Integral
from typing import Any

import numpy as np

from vtssl.data.images.decoding import ImageInput
from vtssl.data.sources.scratch import cache_folder
from vtssl.errors import InputError
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import extract, finite
from vtssl.inference.gallery import Gallery, Hit
from vtssl.inference.keys import image_keys
from vtssl.inference.unchecked_index import unchecked_embeddings
from vtssl.storage.features import FeatureStore
from vtssl.threads import batched

_ROWS_AT_ONCE = 4096


def search_images(model: Embedder, gallery: Gallery, text: str | None, like: ImageInput | None, top: int) -> list[Hit]:
    """The `top` rows of the gallery, best first. Those with equal scores keep their order."""
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"top is {top!r}, but must be a whole number of at least 1.")
    query = _query(model, text, like)
    if not gallery.images:
        return []
    scores = _scores(model, gallery, query).clip(-1, 1)
    if not len(readable := np.flatnonzero(~np.isnan(scores))):
        raise gallery.none_readable()
    return [Hit(int(row), float(scores[row])) for row in readable[(-scores[readable]).argsort(kind="stable")[:top]]]


def open_index(model: Embedder) -> FeatureStore:
    folder = cache_folder() / "search" / f"{model.index_name()}.checked"
    return FeatureStore(folder, "Make room, or set VTSSL_CACHE to another folder.")


def _query(model: Embedder, text: str | None, like: ImageInput | None) -> np.ndarray:
    images = model.encoder("image")
    if (text is None) == (like is None):
        raise InputError("Search for either a text or, with like=, an image.")
    if like is not None:
        ((_, z),) = extract(images, [like])
        return _embeddings(model, finite(z))[0]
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


def _embeddings(model: Embedder, z: np.ndarray) -> np.ndarray:
    if "text" in model.sides:
        return finite(model.project(z, "image"))
    # With no text tower there is no shared space, and the head G may never have been trained.
    return z / np.linalg.norm(z, axis=1, keepdims=True).clip(1e-12)


def _scores(model: Embedder, gallery: Gallery, query: np.ndarray) -> np.ndarray:
    """Each image's score, or NaN if it cannot be read. Encodes and adds those of which the index has no sound row."""
    index, keys = open_index(model), image_keys(gallery.images)
    scores = np.full(len(keys), np.nan, np.float32)

    def missing() -> list[int]:
        return np.flatnonzero(np.isnan(scores)).tolist()

    def score(rows: Any, embeddings: np.ndarray) -> None:
        # Not a matrix product, whose rounding depends on a row's place: equal embeddings should tie.
        scores[rows] = np.einsum("ij,j->i", embeddings, query)

    def look_up() -> None:
        for rows in batched(missing(), _ROWS_AT_ONCE):
            stored = zip(rows, index.read([keys[row] for row in rows]), strict=True)
            if found := {row: z for row, z in stored if z is not None}:
                score([*found], np.array([*found.values()]))

    look_up()
    for block in unchecked_embeddings(index.folder.with_suffix(""), gallery, missing(), len(query)):
        score(*block)
    if missing():
        with index.turn(keys):
            look_up()
            for rows, z in gallery.extract(model.encoder("image"), missing()):
                index.append([keys[row] for row in rows], embeddings := _embeddings(model, finite(z)))
                score(rows, embeddings)
    return scores
