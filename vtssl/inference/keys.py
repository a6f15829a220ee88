"""The names under which embeddings are cached: one for the model, and one for each image."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version

import numpy as np
from PIL import Image
from torch import nn

from vtssl.data.images.decoding import BadImage, decode, held
from vtssl.data.sources.scratch import is_scratch
from vtssl.network.identity import checksums
from vtssl.inference.gallery import GalleryImage
from vtssl.network.towers.image import ImageTower

KEY = np.dtype("S16")

# Raise it when vtssl's decoding or pooling changes.
_INDEX_VERSION = 2
_LIBRARIES = ("pillow", "timm", "transformers")


def model_key(tower: ImageTower, head: nn.Module | None) -> str:
    """Changes with the preprocessing and with any weight, even one that was changed in memory."""
    about = [_INDEX_VERSION, *map(version, _LIBRARIES), tower.identity(), tuple(tower.resize), repr(head)]
    digest = hashlib.sha256(ascii(about).encode())
    for part in [tower] if head is None else [tower, head]:
        for name, weights in (*part.named_parameters(), *part.named_buffers()):
            digest.update(f"{name} {weights.dtype} {tuple(weights.shape)}".encode())
            for sums in checksums(weights):
                digest.update(sums)
    return digest.hexdigest()[:32]


def image_keys(images: Sequence[GalleryImage]) -> np.ndarray:
    """A key for each image, which changes when the image does. Files are not opened."""
    # Renaming a file keeps its size and modification time, and renaming its folder keeps all but the inode.
    return _keys(images, lambda status: f"file {status.st_ino} {status.st_ctime_ns}")


def unchecked_keys(images: Sequence[GalleryImage], written: int) -> np.ndarray:
    """The keys in an `UncheckedIndex`. A file that was touched after that was `written` may be another by now."""
    return _keys(images, lambda status: "file" if status.st_ctime_ns <= written else "unknown")


def _keys(images: Sequence[GalleryImage], mark: Callable[[os.stat_result], str]) -> np.ndarray:
    real_path = cache(os.path.realpath)

    def key(image: GalleryImage) -> bytes:
        try:
            return hashlib.sha256(_identity(image, real_path, mark)).digest()[: KEY.itemsize]
        except (OSError, ValueError, BadImage):
            # No index holds the empty key, so the image is tried, and reported then.
            return b""

    return np.fromiter(map(key, images), KEY, len(images))


def _identity(image: GalleryImage, real_path: Callable[[str], str], mark: Callable[[os.stat_result], str]) -> bytes:
    if isinstance(image, Image.Image):
        pixels = decode(image)
        return f"pixels {pixels.size}".encode() + pixels.tobytes()
    if image.size >= 0 and is_scratch(image.container):
        return b"bytes " + held(image).data
    path = real_path(image.container)
    # os.path, since pathlib would take most of the time of a search.
    path = os.path.join(path, image.name) if image.size < 0 else path  # noqa: PTH118
    try:
        status = os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        status = image.file().stat()
    return os.fsencode(f"{mark(status)} {status.st_size} {status.st_mtime_ns} {image.offset} {path}")
