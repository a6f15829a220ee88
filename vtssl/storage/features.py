"""Vectors on disk, each under a key. Training's feature cache and the search index are both such a store."""

import os
import struct
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from vtssl.console import log
from vtssl.formats.files import atomic

KEY_BYTES = 16
# A vector's key, its place and size in bytes, and a checksum that covers the key too.
_ROW = struct.Struct(f"<{KEY_BYTES}sQII")
_TURNS = 64


class FeatureStore:
    """The vectors are in embeddings.f32, and may differ in length. `rows` says where each is.

    A vector counts once its row is written, and while its checksum holds. So a process may be killed at any point, and
    one that only reads needs no lock. A store that is damaged, full or read-only gives what it can.
    """

    def __init__(self, folder: Path, remedy: str, most_bytes: float = float("inf"), dtype: str = "<f4") -> None:
        """`remedy` ends the warning that the store takes no more. With `most_bytes` 0, the disk is never used."""
        self.folder, self.takes_more = folder, most_bytes > 0
        self._remedy, self._most_bytes, self._dtype = remedy, most_bytes, dtype
        self._vectors, self._rows = folder / "embeddings.f32", folder / "rows"
        self._table, self._places = bytearray(), dict[bytes, int]()
        self._inode = 0
        self._catching_up = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self._remedy, self._most_bytes, self._dtype)

    def read(self, keys: Sequence[bytes]) -> list[np.ndarray | None]:
        """The vector of each key, or None if it has none that is sound."""
        found: dict[bytes, np.ndarray] = {}
        if self._most_bytes and keys:
            with suppress(OSError):
                found |= self._sound(keys)
            with suppress(OSError):
                if not found.keys() >= set(keys) and self._catch_up():
                    found |= self._sound([key for key in keys if key not in found])
        return list(map(found.get, keys))

    def append(self, keys: Sequence[bytes], vectors: Iterable[np.ndarray]) -> None:
        """A key stands for one vector, so append it again only to replace a damaged one. NaN and inf are left out."""
        pairs = zip(keys, vectors, strict=True)
        new = [(key, z.astype(self._dtype).tobytes()) for key, z in pairs if np.isfinite(z).all()]
        if not (self.takes_more and new):
            return
        # On a disk without flock, a process that was killed on another host holds the lock for ever.
        with self._if_possible(), FileLock(self.folder / "append.lock", timeout=60):
            rows = []
            with self._vectors.open("ab") as file:
                for key, content in new:
                    if file.tell() + len(content) > self._most_bytes:
                        self._refuse_more("it is full")
                        break
                    rows.append(_ROW.pack(key, file.tell(), len(content), zlib.crc32(content, zlib.crc32(key))))
                    file.write(content)
            with self._rows.open("ab") as file:
                file.truncate(file.tell() - file.tell() % _ROW.size)  # What a killed process left half written.
                file.write(b"".join(rows))

    def drop(self, keys: Collection[bytes]) -> None:
        """Gives back the space of vectors that all have one length. The last ones move into the gaps."""
        if not (keys and self._rows.exists()):
            return
        with self._if_possible(), FileLock(self.folder / "append.lock"), self._vectors.open("r+b") as file:
            self._catch_up()
            rows = [_ROW.unpack_from(self._table, place) for key, place in self._places.items() if key not in keys]
            size, length = mode([row[2] for row in rows] or [0]) or 1, file.seek(0, os.SEEK_END)
            rows = sorted((row for row in rows if row[2] == size <= length - row[1]), key=lambda row: row[1])
            slots = range(0, len(rows) * size, size)
            gaps = iter(sorted(set(slots).difference(row[1] for row in rows)))
            for number, (key, start, _, checksum) in enumerate(rows):
                if start not in slots:
                    file.seek(start)
                    content = file.read(size)
                    rows[number] = key, file.seek(next(gaps)), size, checksum
                    file.write(content)
            file.flush()
            # Until the rows are replaced, each vector that moved is still in its old place too.
            with atomic(self._rows) as partial:
                partial.write_bytes(b"".join(_ROW.pack(*row) for row in rows))
            file.truncate(slots.stop)

    @contextmanager
    def turn(self, keys: Sequence[bytes]) -> Iterator[None]:
        """Waits for any process that is adding these same keys, so that two do not both encode them."""
        lock = FileLock(self.folder / f"turn-{zlib.crc32(b''.join(keys)) % _TURNS}.lock")
        with ExitStack() as held:
            with self._if_possible():
                try:
                    held.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    log.info("Waiting for another command to finish encoding.")
                    held.enter_context(lock)
            yield

    def _catch_up(self) -> bool:
        """Reads the rows that any process has added, and says whether there were any."""
        status = self._rows.stat()
        if (status.st_ino, status.st_size // _ROW.size) == (self._inode, len(self._table) // _ROW.size):
            return False
        with self._catching_up, self._rows.open("rb") as file:
            if status.st_ino != self._inode or status.st_size < len(self._table):  # It was replaced or deleted.
                self._table, self._places, self._inode = bytearray(), {}, status.st_ino
            start = file.seek(len(self._table))
            added = file.read()
            self._table += added[: len(added) - len(added) % _ROW.size]
            places = range(start, len(self._table), _ROW.size)
            self._places.update((added[place - start : place - start + KEY_BYTES], place) for place in places)
        return True

    def _sound(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
        """Not through a memory map, which takes long to make, and whose pages would count as memory."""
        if not (places := {key: self._places[key] for key in keys if key in self._places}):
            return
        with self._vectors.open("rb", buffering=0) as file:
            end = file.seek(0, os.SEEK_END)
            for key, place in places.items():
                _, start, size, checksum = _ROW.unpack(self._table[place : place + _ROW.size])
                if size and start + size <= end:
                    file.seek(start)
                    if zlib.crc32(content := file.read(size), zlib.crc32(key)) == checksum:
                        yield key, np.frombuffer(content, self._dtype)

    @contextmanager
    def _if_possible(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._refuse_more(error.strerror or "another process holds its append.lock")

    def _refuse_more(self, reason: str | None) -> None:
        if self.takes_more:
            log.warning(f"{self.folder} takes no more features ({reason}), so new ones are not kept. {self._remedy}")
        self.takes_more = False
