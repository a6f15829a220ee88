"""What identifies an example under any name: a digest of its bytes or its text, and an image's sketch."""

import hashlib
import os
import time

import numpy as np

from vtssl.data.images.decoding import BadImage, StoredImage
from vtssl.data.images.twins import SKETCH, sketch
from vtssl.data.records import Records
from vtssl.data.sources.memo import remembered
from vtssl.data.sources.scratch import is_scratch
from vtssl.seeds import stable_hash

# Raise it when decoding or the sketch changes.
_SKETCH_VERSION = 1
# A file's times may not move for a change within this many nanoseconds of the one before.
_SETTLED = 2 * 10**9


def digest_of(content: bytes) -> int:
    """0 stands for an image that cannot be read."""
    return len(content) and int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def image_digests(records: Records) -> np.ndarray:
    """A file is read again only if it has changed."""

    def compute(row: int) -> bytes:
        try:
            return digest_of(records.image(row).read()).to_bytes(8)
        except (OSError, ValueError):
            return b""

    found = remembered(range(len(records)), lambda row: _status(records.image(row)), compute, "Checking images")
    return np.array([int.from_bytes(digest) for digest in found], dtype=np.int64)


def text_digests(records: Records) -> np.ndarray:
    words = (records.text(row).split() for row in range(len(records)))
    return np.fromiter((stable_hash("text", *own) if own else 0 for own in words), np.int64, len(records))


def sketches_of(records: Records) -> np.ndarray:
    """The sketch of each image, once the records have their digests. It is all zeros if the image is unreadable."""

    def compute(row: int) -> bytes:
        try:
            return sketch(records.image(row))
        except BadImage:
            return b""

    def key(row: int) -> object:
        return (_SKETCH_VERSION, digest) if (digest := int(records.digests[row])) else None

    sketches = np.zeros((len(records), SKETCH), np.uint8)
    for row, found in enumerate(remembered(range(len(records)), key, compute, "Looking for copies")):
        sketches[row, : len(found)] = np.frombuffer(found, np.uint8)
    return sketches


def _status(image: StoredImage) -> object:
    # os.path, since pathlib would take most of the time.
    path = image.container if image.size >= 0 else os.path.join(image.container, image.name)  # noqa: PTH118
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    if is_scratch(path) or time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns) < _SETTLED:
        return None
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, image.offset, image.size
