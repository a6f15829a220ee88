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
# Two of these can differ in one place alone, whereas any change shifts the rest of a compressed file.
_UNCOMPRESSED = (".tif", ".tiff", ".bmp", ".ppm", ".pgm")
_ROWS_FOR_A_THREAD = 512
_FEWEST_FOR_A_BAR = 20_000


def digests_of(records: Records) -> np.ndarray:
    """A digest for each record, or 0 if its image cannot be read. Only suspected copies are read whole."""

    def of_rows(rows: Sequence[int]) -> list[int]:
        return [_digest(records.image(row)) for row in rows]

    blocks = in_threads(of_rows, batched(range(len(records)), _ROWS_FOR_A_THREAD), ahead=16)
    show = len(records) >= _FEWEST_FOR_A_BAR and is_main_process()
    found = track((digest for block in blocks for digest in block), "Looking for copies", len(records), show=show)
    digests = np.array(list(found), dtype=np.int64)
    _, group, sizes = np.unique(digests, return_inverse=True, return_counts=True)
    for row in np.flatnonzero((sizes[group] > 1) & (digests != 0)).tolist():
        if records.names[row].lower().endswith(_UNCOMPRESSED):
            digests[row] = _digest(records.image(row), whole=True)
    return digests


def sampled_digest(file: IO[bytes], start: int, size: int, whole: bool = False) -> int:
    """A digest of the size of some bytes, and of their first, middle and last piece."""
    whole = whole or size <= 3 * _PIECE
    digest = hashlib.blake2b(str(size).encode(), digest_size=8)
    for offset in [0] if whole else [0, size // 2, size - _PIECE]:
        file.seek(start + offset)
        digest.update(file.read(size if whole else _PIECE))
    return size and int.from_bytes(digest.digest()) >> 1


def _digest(image: StoredImage, whole: bool = False) -> int:
    try:
        with image.opened() as file:
            return sampled_digest(file, image.offset, file.seek(0, 2) if image.size < 0 else image.size, whole)
    except (OSError, ValueError):
        return 0
