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
from vtssl.data.images.decoding import BadImage, HeldImage, StoredImage, held, or_why_not
from vtssl.errors import first_line
from vtssl.threads import batched

_PAGE = 16384  # Each page is a call to the system, and one of SQLite's default size holds half a row.
_CREATE = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, z BLOB NOT NULL, crc INTEGER NOT NULL)"
_INSERT = "INSERT OR REPLACE INTO features VALUES (?, ?, ?)"
_SELECT = "SELECT key, CAST(z AS BLOB), crc FROM features WHERE key IN ({})"
_KEYS_AT_ONCE = 500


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
            database.executescript(f"PRAGMA synchronous = OFF; PRAGMA page_size = {_PAGE}")
            database.execute(f"PRAGMA max_page_count = {self._most_pages}")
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
        (entry,) = self.images([image], pixels, way)
        if isinstance(entry, BadImage):
            raise entry
        return entry

    def images(
        self, images: Sequence[StoredImage | HeldImage], pixels: Callable[[HeldImage], Tensor], way: str = ""
    ) -> list[Entry | BadImage]:
        """The same for several, with one query, and with the reason in the place of an unreadable image."""
        files = [or_why_not(held, image) for image in images]
        keys = [b"" if isinstance(file, BadImage) else _key(way.encode(), file.data) for file in files]
        stored = self._stored(keys)

        def entry(file: HeldImage, key: bytes) -> Entry:
            return Entry(key, stored[key]) if key in stored else Entry(key, None, pixels(file).numpy())

        return [f if isinstance(f, BadImage) else or_why_not(entry, f, key) for f, key in zip(files, keys, strict=True)]

    def text(self, text: str) -> Entry:
        key = _key(text.encode(errors="surrogatepass"))
        return Entry(key, self._stored([key]).get(key), text)

    @property
    def takes_more(self) -> bool:
        return _INSERT in self._usable

    def complete(self, entries: Sequence[Entry], encode: Callable[[list[Any]], Iterable[Tensor]]) -> Tensor:
        """The features of all `entries`, as float32 on the CPU. The new ones come from `encode`, and are stored."""
        return torch.from_numpy(np.array(self.rows(entries, encode)))

    def rows(self, entries: Sequence[Entry], encode: Callable[[list[Any]], Iterable[Tensor]]) -> list[Any]:
        """The same as a vector for each entry. They may differ in length."""
        # Looked up again: a worker runs ahead, and the batch before this one may have brought them.
        known = {key: features for key, features, _ in entries if features is not None}
        known |= self._stored([entry.key for entry in entries if entry.key not in known])
        if new := {key: needs for key, _, needs in entries if key not in known}:
            computed = {key: z.numpy() for key, z in zip(new, encode(list(new.values())), strict=True)}
            finite = [(key, np.asarray(z, "<f4").tobytes()) for key, z in computed.items() if np.isfinite(z).all()]
            self._execute(_INSERT, [(key, z, _checksum(key, z)) for key, z in finite])
            known |= computed
        return [known[entry.key] for entry in entries]

    def _stored(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        rows = self._execute(_SELECT, list(batched(keys, _KEYS_AT_ONCE))) if keys else ()
        return {key: np.frombuffer(z, "<f4") for key, z, crc in rows if z and _checksum(key, z) == crc}

    def _execute(self, statement: str, rows: Sequence[Sequence[Any]]) -> list[Any]:
        if statement in self._usable:
            try:
                with self._connections.own() as database:
                    if statement == _INSERT:
                        return database.executemany(statement, rows).fetchall()
                    queries = ((statement.format(",".join("?" * len(row))), row) for row in rows)
                    return [found for query in queries for found in database.execute(*query).fetchall()]
            except sqlite3.Error as error:
                # One that is full or read-only still gives what it has.
                self._usable -= {_INSERT} if statement == _INSERT else {_INSERT, _SELECT}
                remedy = "Raise data.cache_gigabytes, or make room" if "full" in str(error) else "Delete it"
                log.warning(f"The cache {self._file} takes no more features ({first_line(error)}). {remedy}.")
        return []


def _key(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(filter(None, parts))).digest()


def _checksum(key: bytes, features: bytes) -> int:
    return zlib.crc32(features, zlib.crc32(key))
