"""The search index of format 2: embeddings and their keys, with no checksums. It is only ever read."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vtssl.inference.extraction import Extracted
from vtssl.inference.gallery import Gallery
from vtssl.inference.keys import keys_marked
from vtssl.storage.features import KEY_BYTES
from vtssl.threads import batched

_ROWS_AT_ONCE = 4096


def unchecked_embeddings(folder: Path, gallery: Gallery, rows: list[int], width: int) -> Iterator[Extracted]:
    """Yields those of the gallery's `rows` that the index in `folder` has, and that still are of unit length."""
    vectors, listed = folder / "embeddings.f32", folder / "keys"
    if not (rows and vectors.is_file() and listed.is_file()):
        return
    count = min(vectors.stat().st_size // (4 * width), listed.stat().st_size // KEY_BYTES)
    places = {key: place for place, key in enumerate(np.fromfile(listed, f"V{KEY_BYTES}", count).tolist())}
    # A file that was touched after the index was written may be another by now.
    written = listed.stat().st_ctime_ns
    keys = keys_marked([gallery.images[row] for row in rows], lambda s: "file" if s.st_ctime_ns <= written else "new")
    found = ((row, places[key]) for row, key in zip(rows, keys, strict=True) if key in places)
    for own, at in (np.array(block).T for block in batched(found, _ROWS_AT_ONCE)):
        z = np.asarray(np.memmap(vectors, "<f4", "r", shape=(count, width)))[at]
        is_sound = np.abs(np.einsum("ij,ij->i", z, z) - 1) < 1e-5
        yield Extracted(own[is_sound], z[is_sound])
