"""A tower's features on disk, each under a hash of its input's own bytes, so that none can go stale."""

import hashlib
import math
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vtssl.console import log
from vtssl.data.images.decoding import HeldImage, StoredImage, held
from vtssl.errors import first_line

_PAGE = 4096  # SQLite's default.
_CREATE = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, z BLOB NOT NULL, crc INTEGER NOT NULL)"
_INSERT = "INSERT OR REPLACE INTO features VALUES (?, ?, ?)"
_SELECT = "SELECT CAST(z AS BLOB), crc FROM features WHERE key = ?"


class Entry(NamedTuple):
    """An input's features, or else what the tower needs to compute them. Arrays pass cheaply between processes."""

    key: bytes
    features: np.ndarray | None
    needs: Any = None


class CachedRows(NamedTuple):
    """One side of a batch, for the frozen tower of `modality`."""

    modality: str
    entries: list[Entry]


class _Connection(sqlite3.Connection):
    def __del__(self) -> None:
        self.close()


class _Connections(threading.local):
    """A connection for each thread of each process, since one must pass to neither another thread nor a worker."""

    def __init__(self, file: Path, most_pages: int) -> None:
        self._file, self._most_pages, self._by_process = file, most_pages, dict[int, _Connection]()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Connections, (self._file, self._most_pages)

    def own(self) -> sqlite3.Connection:
        if os.getpid() not in self._by_process:
            database = sqlite3.connect(self._file, timeout=60, factory=_Connection, check_same_thread=False)
            # A crash may then damage the file, which the checksums notice.
            database.executescript(f"PRAGMA synchronous = OFF; PRAGMA max_page_count = {self._most_pages}")
            self._by_process[os.getpid()] = database
        return self._by_process[os.getpid()]


class FeatureCache:
    """One tower's features in an SQLite file, which processes share. If it fails, features are computed again."""

    def __init__(self, file: Path, gigabytes: float) -> None:
        self._file = file
        self._connections = _Connections(file, math.ceil(gigabytes * 1e9 / _PAGE))
        self._usable = {_CREATE, _INSERT, _SELECT} if gigabytes else set()
        if gigabytes:
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
        self._execute(_CREATE, [()])

    def image(self, image: StoredImage | HeldImage, pixels: Callable[[HeldImage], Tensor], way: str = "") -> Entry:
        """Calls `pixels` only if the image is new. `way` names any preprocessing but the tower's own."""
        read = held(image)
        entry = self._look_up(way.encode() + read.data)
        return entry._replace(needs=pixels(read).numpy()) if entry.features is None else entry

    def text(self, text: str) -> Entry:
        return self._look_up(text.encode(errors="surrogatepass"))._replace(needs=text)

    @property
    def takes_more(self) -> bool:
        return _INSERT in self._usable

    def complete(self, entries: Sequence[Entry], encode: Callable[[list[Any]], Iterable[Tensor]]) -> Tensor:
        """The features of all `entries`, as float32 on the CPU. The new ones come from `encode`, and are stored."""
        return torch.from_numpy(np.array(self.rows(entries, encode)))

    def rows(self, entries: Sequence[Entry], encode: Callable[[list[Any]], Iterable[Tensor]]) -> list[Any]:
        """The same as a vector for each entry. They may differ in length."""
        # Looked up again: a worker runs ahead, and the batch before this one may have brought them.
        known = {key: self._stored(key) if features is None else features for key, features, _ in entries}
        if new := {key: needs for key, _, needs in entries if known[key] is None}:
            computed = {key: z.numpy() for key, z in zip(new, encode(list(new.values())), strict=True)}
            finite = [(key, z.astype("<f4").tobytes()) for key, z in computed.items() if np.isfinite(z).all()]
            self._execute(_INSERT, [(key, z, zlib.crc32(key + z)) for key, z in finite])
            known |= computed
        return [known[entry.key] for entry in entries]

    def _look_up(self, content: bytes) -> Entry:
        key = hashlib.sha256(content).digest()
        return Entry(key, self._stored(key))

    def _stored(self, key: bytes) -> np.ndarray | None:
        whole = [z for z, crc in self._execute(_SELECT, [(key,)]) if z and zlib.crc32(key + z) == crc]
        return np.frombuffer(whole[0], "<f4") if whole else None

    def _execute(self, statement: str, rows: Sequence[tuple]) -> list[Any]:
        if statement in self._usable:
            try:
                with self._connections.own() as database:
                    return [found for row in rows for found in database.execute(statement, row)]
            except sqlite3.Error as error:
                # One that is full or read-only still gives what it has.
                self._usable -= {_INSERT} if statement == _INSERT else {_INSERT, _SELECT}
                remedy = "Raise data.cache_gigabytes, or make room" if "full" in str(error) else "Delete it"
                log.warning(f"The cache {self._file} takes no more features ({first_line(error)}). {remedy}.")
        return []
