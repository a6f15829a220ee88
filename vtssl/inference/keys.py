"""The key of each image in a search index. It goes by the file's status, so no known file is opened."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import cache

from PIL import Image

from vtssl.data.images.decoding import BadImage, decode, held
from vtssl.data.sources.scratch import is_scratch
from vtssl.inference.gallery import GalleryImage
from vtssl.storage.features import KEY_BYTES


def image_keys(images: Sequence[GalleryImage]) -> list[bytes]:
    """A key for each image, which changes when the image does."""
    # Renaming a file keeps its size and modification time, and renaming its folder keeps all but the inode.
    return keys_marked(images, lambda status: f"file {status.st_ino} {status.st_ctime_ns}")


def keys_marked(images: Sequence[GalleryImage], mark: Callable[[os.stat_result], str]) -> list[bytes]:
    real_path = cache(os.path.realpath)

    def key(image: GalleryImage) -> bytes:
        try:
            return hashlib.sha256(_identity(image, real_path, mark)).digest()[:KEY_BYTES]
        except (OSError, ValueError, BadImage):
            # No index holds the empty key, so the image is tried, and reported then.
            return b""

    return list(map(key, images))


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
