"""Embeddings that are kept in vtssl's cache, so that a model encodes each image and each text once."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from vtssl.data.sources.scratch import cache_folder
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import Extracted, extract_texts, finite
from vtssl.inference.gallery import Gallery
from vtssl.inference.keys import image_keys
from vtssl.inference.unchecked_index import unchecked_embeddings
from vtssl.inference.upkeep import drop_stale
from vtssl.storage.features import KEY_BYTES, FeatureStore
from vtssl.threads import batched

_ROWS_AT_ONCE = 4096
_REMEDY = "Make room, or set VTSSL_CACHE to another folder."

# Gives the embeddings of as many of the rows as it can.
Supply = Callable[[list[int]], Iterable[Extracted]]


def open_index(model: Embedder) -> FeatureStore:
    return FeatureStore(cache_folder() / "search" / f"{model.index_name()}.checked", _REMEDY)


def open_text_index(model: Embedder) -> FeatureStore:
    return FeatureStore(cache_folder() / "search" / f"{model.identity()}.texts", _REMEDY)


def image_embeddings(model: Embedder, gallery: Gallery, width: int | None) -> Iterator[Extracted]:
    """Of every chosen image that can be read, in no order. Given their `width`, it reads an index of format 2 too."""
    index = open_index(model)

    def earlier(rows: list[int]) -> Iterable[Extracted]:
        return unchecked_embeddings(index.folder.with_suffix(""), gallery, rows, width) if width else ()

    def encode(rows: list[int]) -> Iterator[Extracted]:
        return (Extracted(own, embedded(model, z)) for own, z in gallery.extract(model.encoder("image"), rows))

    drop_stale(index, gallery, keys := image_keys(gallery.images))
    return _stored_or_new(index, keys, encode, earlier, gallery.chosen)


def image_features(model: Embedder, gallery: Gallery) -> Iterator[Extracted]:
    """The same for the tower's features, which have an index of their own."""
    index = FeatureStore(open_index(model).folder.with_suffix(".features"), _REMEDY)
    drop_stale(index, gallery, keys := image_keys(gallery.images))
    return _stored_or_new(index, keys, partial(gallery.extract, model.encoder("image")))


def text_embeddings(model: Embedder, texts: Sequence[str]) -> Iterator[Extracted]:
    """Of every text, in no order."""

    def encode(rows: list[int]) -> Iterator[Extracted]:
        numbers = np.array(rows)
        for own, z in extract_texts(model.encoder("text"), [texts[row] for row in rows], title="Encoding captions"):
            yield Extracted(numbers[own], finite(model.project(z, "text")))

    return _stored_or_new(open_text_index(model), text_keys(texts), encode)


def text_keys(texts: Sequence[str]) -> list[bytes]:
    return [hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:KEY_BYTES] for text in texts]


def embedded(model: Embedder, z: np.ndarray) -> np.ndarray:
    """From images' features to embeddings of unit length."""
    if "text" in model.sides:
        return finite(model.project(finite(z), "image"))
    # With no text tower there is no shared space, and the head G may never have been trained.
    return finite(z) / np.linalg.norm(z, axis=1, keepdims=True).clip(1e-12)


def _stored_or_new(
    store: FeatureStore,
    keys: Sequence[bytes],
    encode: Supply,
    earlier: Supply = lambda _: (),
    chosen: np.ndarray | None = None,
) -> Iterator[Extracted]:
    is_missing = np.ones(len(keys), dtype=bool) if chosen is None else chosen.copy()

    def supplied(supply: Supply) -> Iterator[Extracted]:
        for block in supply(np.flatnonzero(is_missing).tolist()):
            is_missing[block.rows] = False
            yield block

    def look_up(wanted: list[int]) -> Iterator[Extracted]:
        for rows in batched(wanted, _ROWS_AT_ONCE):
            stored = zip(rows, store.read([keys[row] for row in rows]), strict=True)
            if found := {row: z for row, z in stored if z is not None}:
                yield Extracted(np.array([*found]), np.array([*found.values()]))

    yield from supplied(look_up)
    yield from supplied(earlier)
    if is_missing.any():
        with store.turn(keys):
            yield from supplied(look_up)
            for block in supplied(encode):
                store.append([keys[row] for row in block.rows], block.z)
                yield block
