"""Small values that take long to compute, such as an image's digest, kept between commands in vtssl's cache."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from filelock import FileLock

from vtssl.console import is_main_process, track
from vtssl.data.sources.scratch import cache_folder
from vtssl.threads import batched, in_threads

T = TypeVar("T")

_AT_ONCE, _FOR_A_THREAD, _FEWEST_FOR_A_BAR = 512, 32, 2000


def remembered(
    items: Sequence[T], key: Callable[[T], object], compute: Callable[[T], bytes], title: str
) -> Iterator[bytes]:
    """Yields `compute` of each item. One whose key is None, or whose value is empty, is not kept."""
    with closing(_Memo()) as memo:
        values = (value for block in batched(items, _AT_ONCE) for value in memo.values(block, key, compute))
        yield from track(values, title, len(items), show=len(items) >= _FEWEST_FOR_A_BAR and is_main_process())


class _Memo:
    """If the file cannot be used, everything is computed."""

    def __init__(self) -> None:
        self._file, self._database = cache_folder() / "images.sqlite", sqlite3.connect(":memory:")
        with suppress(OSError, sqlite3.Error):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._database.execute("ATTACH ? AS memo", [str(self._file)])
            self._database.execute("CREATE TABLE IF NOT EXISTS memo.kept (key BLOB PRIMARY KEY, value BLOB NOT NULL)")

    def close(self) -> None:
        self._database.close()

    def values(self, items: list[T], key: Callable[[T], object], compute: Callable[[T], bytes]) -> list[bytes]:
        keys = [own and hashlib.sha256(ascii(own).encode()).digest()[:16] for own in map(key, items)]
        if (known := self._read(keys)).keys() >= set(keys):
            return [known[own] for own in keys]
        with ExitStack() as held:
            # The processes of a launch all want the same values at once, and one of them does the work.
            with suppress(OSError):
                held.enter_context(FileLock(f"{self._file}.{hashlib.sha256(ascii(keys).encode()).hexdigest()[0]}.lock"))
            known = self._read(keys)
            rows = [row for row, own in enumerate(keys) if own not in known]
            blocks = in_threads(lambda block: [compute(items[row]) for row in block], batched(rows, _FOR_A_THREAD), 16)
            new = dict(zip(rows, (value for block in blocks for value in block), strict=True))
            with suppress(sqlite3.Error), self._database:
                kept = [(keys[row], value) for row, value in new.items() if keys[row] and value]
                self._database.executemany("INSERT OR REPLACE INTO memo.kept VALUES (?, ?)", kept)
        return [new[row] if row in new else known[own] for row, own in enumerate(keys)]

    def _read(self, keys: list[object]) -> dict[object, bytes]:
        with suppress(sqlite3.Error):
            marks = ",".join("?" * len(keys))
            return dict(self._database.execute(f"SELECT key, value FROM memo.kept WHERE key IN ({marks})", keys))
        return {}
