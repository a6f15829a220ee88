"""A tower's features on disk, each under a hash of its input's own bytes, so that none can go stale."""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vtssl.console import log
from vtssl.data.images import HeldImage, Resize, StoredImage, decode, held
from vtssl.errors import first_line


class Entry(NamedTuple):
    """An input's features, or else what the tower needs to compute them. Arrays pass cheaply between processes."""

    key: bytes
    features: np.ndarray | None
    needs: Any = None


class FeatureCache:
    """`file` is named for the tower. Processes share it. If it cannot be used, features are computed anew."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._usable = True
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
        self._execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, z BLOB NOT NULL)", [()])

    def image(self, image: StoredImage | HeldImage, resize: Resize) -> Entry:
        """Decodes the image only if it is new."""
        read = held(image)
        entry = self._look_up(read.data)
        return entry._replace(needs=resize(decode(read)).numpy()) if entry.features is None else entry

    def text(self, text: str) -> Entry:
        return self._look_up(text.encode(errors="surrogatepass"))._replace(needs=text)

    def complete(self, entries: Sequence[Entry], encode: Callable[[list[Any]], Tensor]) -> Tensor:
        """The features of all, as float32 on the CPU. The new ones come from `encode`, and are stored."""
        # Looked up again: a worker runs ahead, and the batch before this one may have brought them.
        known = {key: self._stored(key) if features is None else features for key, features, _ in entries}
        if new := {key: needs for key, _, needs in entries if known[key] is None}:
            computed = dict(zip(new, encode(list(new.values())).numpy(), strict=True))
            finite = [(key, z.astype("<f4").tobytes()) for key, z in computed.items() if np.isfinite(z).all()]
            self._execute("INSERT OR IGNORE INTO features VALUES (?, ?)", finite)
            known |= computed
        return torch.from_numpy(np.array([known[entry.key] for entry in entries]))

    def _look_up(self, content: bytes) -> Entry:
        key = hashlib.sha256(content).digest()
        return Entry(key, self._stored(key))

    def _stored(self, key: bytes) -> np.ndarray | None:
        rows = self._execute("SELECT z FROM features WHERE key = ?", [(key,)])
        return np.frombuffer(rows[0][0], "<f4") if rows else None

    def _execute(self, statement: str, rows: Sequence[tuple]) -> list[Any]:
        if self._usable:
            try:
                # Opened for one use, since a connection must not pass to another thread or a forked worker.
                with closing(sqlite3.connect(self._file, timeout=60)) as database, database:
                    return [found for row in rows for found in database.execute(statement, row)]
            except sqlite3.Error as error:
                log.warning(f"The cache {self._file} cannot be used ({first_line(error)}), so this will be slower.")
                self._usable = False
        return []
