"""One model's embeddings on disk, in files that only grow: the embeddings, and the key and the checksum of each."""

import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from vtssl.console import log
from vtssl.inference.keys import KEY

_FLOAT, _CHECKSUM = np.dtype("<f4"), np.dtype("<u4")
_ROWS_AT_ONCE = 4096
_TURNS = 64


def dot_products(embeddings: np.ndarray, query: np.ndarray) -> np.ndarray:
    # Not a matrix product, whose rounding depends on a row's place: equal embeddings should tie.
    return np.einsum("ij,j->i", embeddings, query)


class UncheckedIndex:
    """Embeddings and keys alone, as earlier releases wrote them. It is only read, so that `written` stays true."""

    def __init__(self, folder: Path, width: int) -> None:
        self._folder, self._width = folder, width
        self._embeddings, self._keys = folder / "embeddings.f32", folder / "keys"
        self._row_sizes = {self._embeddings: width * _FLOAT.itemsize, self._keys: KEY.itemsize}

    def __len__(self) -> int:
        try:
            return min(file.stat().st_size // size for file, size in self._row_sizes.items())
        except OSError:
            return 0

    def written(self) -> int:
        return self._keys.stat().st_ctime_ns

    def rows(self, keys: np.ndarray) -> np.ndarray:
        """The last row of each key, which takes the place of a damaged one, or -1 if it has none."""
        if not (count := len(self)):
            return np.full(len(keys), -1)
        stored = np.fromfile(self._keys, KEY, count)
        order = stored.argsort(kind="stable")
        nearest = order[stored.searchsorted(keys, "right", order) - 1]
        return np.where((stored[nearest] == keys) & (keys != b""), nearest, -1)

    def scores(self, rows: np.ndarray, query: np.ndarray) -> np.ndarray:
        """The dot product of `query` with each of `rows`, a block at a time. NaN for -1 and for a damaged row."""
        scores, order = np.full(len(rows), np.nan, np.float32), rows.argsort()[np.sum(rows < 0) :]
        for start in range(0, len(order), _ROWS_AT_ONCE):
            own = rows[block := order[start : start + _ROWS_AT_ONCE]]
            embeddings = _read(self._embeddings, np.dtype((_FLOAT, (self._width,))), own)
            scores[block] = np.where(self._are_sound(own, embeddings), dot_products(embeddings, query), np.nan)
        return scores

    def _are_sound(self, rows: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        return np.abs(np.einsum("ij,ij->i", embeddings, embeddings) - 1) < 1e-5


class Index(UncheckedIndex):
    """A row counts once all of its parts are written.

    So a process may be killed at any point, and one that only reads needs no lock.
    """

    def __init__(self, folder: Path, width: int) -> None:
        super().__init__(folder, width)
        self._checksums = folder / "checksums"
        self._row_sizes[self._checksums] = _CHECKSUM.itemsize
        self._is_writable = True

    def unchecked(self) -> UncheckedIndex:
        """The same model's, whose folder has no ending."""
        return UncheckedIndex(self._folder.with_suffix(""), self._width)

    def append(self, keys: np.ndarray, embeddings: np.ndarray) -> None:
        embeddings = np.ascontiguousarray(embeddings, _FLOAT)
        parts = {self._embeddings: embeddings, self._checksums: _checksums(keys, embeddings), self._keys: keys}
        if self._is_writable:
            with self._if_possible(), FileLock(self._folder / "append.lock"):
                count = len(self)
                # Drops what a killed process left half written.
                for path, size in self._row_sizes.items():
                    path.touch()
                    os.truncate(path, count * size)
                for path, part in parts.items():
                    with path.open("ab") as file:
                        file.write(part.tobytes())

    @contextmanager
    def turn(self, keys: np.ndarray) -> Iterator[None]:
        """Waits for any process that is adding these same keys, so that two do not both encode them."""
        lock = FileLock(self._folder / f"turn-{zlib.crc32(keys.tobytes()) % _TURNS}.lock")
        with ExitStack() as held:
            with self._if_possible():
                self._folder.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    log.info("Waiting for another search to finish encoding.")
                    held.enter_context(lock)
            yield

    def _are_sound(self, rows: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        return _checksums(_read(self._keys, KEY, rows), embeddings) == _read(self._checksums, _CHECKSUM, rows)

    @contextmanager
    def _if_possible(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._is_writable = False
            log.warning(
                f"The search index in {self._folder} cannot be written ({error.strerror}), so the next search will "
                "encode the new images again. To keep them, make room or set VTSSL_CACHE to another folder."
            )


def _read(file: Path, row: np.dtype, rows: np.ndarray) -> np.ndarray:
    """`rows` are in order. The file is mapped anew, so that pages that have been read stop counting as memory."""
    return np.asarray(np.memmap(file, row, "r", shape=int(rows[-1]) + 1))[rows]


def _checksums(keys: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """They cover the key too, so that a row in another's place is not sound."""
    return np.fromiter(map(zlib.crc32, embeddings, map(zlib.crc32, keys.tolist())), _CHECKSUM, len(keys))
