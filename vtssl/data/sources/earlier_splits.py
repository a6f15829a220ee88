"""How runs of formats 1 and 2 chose their training set. They need it to resume, and to tell what they trained on."""

import hashlib
from collections.abc import Iterator

import numpy as np

from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Records, first_rows
from vtssl.data.sources.holding_out import held_out
from vtssl.data.sources.listing import Request

_PIECE = 4096
# TIFF, BMP and PPM, which were read whole.
_UNCOMPRESSED = (b"II", b"MM", b"BM", b"P")


def earlier_training_sets(listed: Records, data: Request, holds_out: bool) -> Iterator[Records]:
    """Format 1 knew no copies, and format 2 those with equal samples of their bytes. Neither left any out."""
    if not holds_out:
        yield listed
        return
    yield listed.select(~held_out(listed, data, np.arange(len(listed)), spelling=str))
    copies = first_rows(sampled_digests(listed)) if data.needs.images else np.arange(len(listed))
    yield listed.select(~held_out(listed, data, copies))


def sampled_digests(records: Records) -> np.ndarray:
    """Of each image's size, and of its first, middle and last piece. 0 if it cannot be read."""
    return np.fromiter((_sampled(records.image(row)) for row in range(len(records))), np.int64, len(records))


def _sampled(image: StoredImage) -> int:
    try:
        with image.opened() as file:
            size = file.seek(0, 2) if image.size < 0 else image.size
            file.seek(image.offset)
            digest = hashlib.blake2b(str(size).encode() + (first := file.read(min(size, _PIECE))), digest_size=8)
            if size <= 3 * _PIECE or first.startswith(_UNCOMPRESSED):
                digest.update(file.read(size - len(first)))
            else:
                for offset in (size // 2, size - _PIECE):
                    file.seek(image.offset + offset)
                    digest.update(file.read(_PIECE))
    except (OSError, ValueError):
        return 0
    return size and int.from_bytes(digest.digest()) >> 1
