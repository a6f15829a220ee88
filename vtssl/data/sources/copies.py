"""A digest of each image's bytes, by which copies are known under any name, and a replaced image under its own."""

import hashlib
from collections.abc import Sequence
from typing import IO

import numpy as np

from vtssl.console import is_main_process, track
from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Records
from vtssl.threads import batched, in_threads

_PIECE = 4096
# TIFF, BMP and PPM. Two of these can differ in one place alone, whereas a change shifts the rest of a compressed file.
_UNCOMPRESSED = (b"II", b"MM", b"BM", b"P")
_ROWS_FOR_A_THREAD = 512
_FEWEST_FOR_A_BAR = 20_000


def digests_of(records: Records) -> np.ndarray:
    """A digest for each record, or 0 if its image cannot be read."""

    def of_rows(rows: Sequence[int]) -> list[int]:
        return [_digest(records.image(row)) for row in rows]

    blocks = in_threads(of_rows, batched(range(len(records)), _ROWS_FOR_A_THREAD), ahead=16)
    show = len(records) >= _FEWEST_FOR_A_BAR and is_main_process()
    found = track((digest for block in blocks for digest in block), "Looking for copies", len(records), show=show)
    return np.array(list(found), dtype=np.int64)


def sampled_digest(file: IO[bytes], start: int, size: int) -> int:
    """A digest of an image's size, and of its first, middle and last piece. Some formats are read whole."""
    file.seek(start)
    digest = hashlib.blake2b(str(size).encode() + (first := file.read(min(size, _PIECE))), digest_size=8)
    if size <= 3 * _PIECE or first.startswith(_UNCOMPRESSED):
        digest.update(file.read(size - len(first)))
    else:
        for offset in (size // 2, size - _PIECE):
            file.seek(start + offset)
            digest.update(file.read(_PIECE))
    return size and int.from_bytes(digest.digest()) >> 1


def _digest(image: StoredImage) -> int:
    try:
        with image.opened() as file:
            return sampled_digest(file, image.offset, file.seek(0, 2) if image.size < 0 else image.size)
    except (OSError, ValueError):
        return 0
