"""One model's embeddings on disk, in two files that only grow: the embeddings, and the key of each."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.inference.keys import KEY

_FLOAT = np.dtype("<f4")
_ROWS_AT_ONCE = 4096
_TURNS = 64


class Index:
    """A row counts once its key is written, which is after its embedding.

    So a process may be killed at any point, and one that only reads needs no lock.
    """

    def __init__(self, folder: Path, width: int) -> None:
        self._folder, self._width = folder, width
        self._embeddings, self._keys = folder / "embeddings.f32", folder / "keys"

    def __len__(self) -> int:
        try:
            keys, embeddings = self._keys.stat().st_size, self._embeddings.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return 0
        return min(keys // KEY.itemsize, embeddings // (self._width * _FLOAT.itemsize))

    def rows(self, keys: np.ndarray) -> np.ndarray:
        """The row of each key, or -1 if it has none."""
        if not (count := len(self)):
            return np.full(len(keys), -1)
        stored = np.fromfile(self._keys, KEY, count)
        order = stored.argsort()
        nearest = order[stored.searchsorted(keys, sorter=order).clip(max=count - 1)]
        return np.where((stored[nearest] == keys) & (keys != b""), nearest, -1)

    def scores(self, rows: np.ndarray, query: np.ndarray) -> np.ndarray:
        """The dot product of `query` with each of `rows`, computed a block at a time."""
        scores, order = np.empty(len(rows), np.float32), rows.argsort()
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            block = order[start : start + _ROWS_AT_ONCE]
            # Mapped anew for each block, so that the pages that have been read stop counting as this process's memory.
            embeddings = np.memmap(self._embeddings, _FLOAT, "r", shape=(int(rows[block[-1]]) + 1, self._width))
            # Not a matrix product, whose rounding depends on a row's place: equal embeddings should tie.
            scores[block] = np.einsum("ij,j->i", embeddings[rows[block]], query)
        return scores

    def append(self, keys: np.ndarray, embeddings: np.ndarray) -> None:
        with self._writing(), FileLock(self._folder / "append.lock"):
            count = len(self)
            with self._embeddings.open("ab") as embeddings_file, self._keys.open("ab") as keys_file:
                # Drops what a killed process left half written.
                keys_file.truncate(count * KEY.itemsize)
                embeddings_file.truncate(count * self._width * _FLOAT.itemsize)
                embeddings_file.write(embeddings.astype(_FLOAT).tobytes())
                embeddings_file.flush()
                os.fsync(embeddings_file.fileno())
                keys_file.write(keys.tobytes())

    @contextmanager
    def turn(self, keys: np.ndarray) -> Iterator[None]:
        """Waits for any process that is adding these same keys, so that two do not both encode them."""
        lock = FileLock(self._folder / f"turn-{zlib.crc32(keys.tobytes()) % _TURNS}.lock")
        with self._writing():
            try:
                held = lock.acquire(timeout=0)
            except Timeout:
                log.info("Waiting for another search to finish encoding.")
                held = lock.acquire()
        with held:
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"The search index in {self._folder} cannot be written ({error.strerror}). "
                "Make room, or set VTSSL_CACHE to another folder."
            ) from None
