"""Shards behind URLs. A broken connection is taken up again where it broke."""

import io
import os
import platform
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import requests
from filelock import FileLock

from vtssl.data.sources.scratch import cache_folder, same_in_other_processes, scratch_file
from vtssl.errors import InputError, first_line
from vtssl.seeds import stable_hash

# Seconds before each further try. They start over whenever bytes arrive.
WAITS = (0, 1, 4, 15)

_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_own = threading.local()


class Missing(InputError):
    pass


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self.last_read = b""
        self.size = 0
        self._blocks = _blocks(url)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._blocks, b""))
        given, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(given)] = given
        self.last_read = (self.last_read + given[-512:])[-512:]
        self.size += len(given)
        return len(given)


def fetch_if_there(url: str) -> bytes | None:
    try:
        return b"".join(_blocks(url))
    except Missing:
        return None


def download(url: str) -> Path:
    """A copy that lasts as long as this process. The processes of a launch on one machine download it only once."""
    launch = os.getppid(), os.environ.get("MASTER_PORT")
    path = scratch_file(f"{stable_hash(url, *launch):x}") / Path(urlsplit(url).path).name
    path.parent.mkdir()
    is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    with _taking_turns() if is_shared else nullcontext():
        for copy in same_in_other_processes(path) if is_shared else ():
            with suppress(OSError):  # Its process may have ended just now.
                path.hardlink_to(copy)
                return path
        with (unfinished := path.parent / ".partial").open("wb") as file:
            shutil.copyfileobj(RemoteFile(url), file)
        return unfinished.replace(path)


def _taking_turns() -> FileLock:
    cache_folder().mkdir(parents=True, exist_ok=True)
    return FileLock(cache_folder() / f"download-{stable_hash(platform.node()):x}.lock")


def has_ranges(url: str) -> bool:
    """Whether the server sends a part of a file when asked to."""
    with suppress(requests.RequestException), _get(url, "0-0") as response:
        return response.status_code == HTTPStatus.PARTIAL_CONTENT
    return False


def fetch_part(url: str, start: int, stop: int) -> bytes:
    return b"".join(_blocks(url, start, stop))


def _get(url: str, span: str | None) -> requests.Response:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
    # Each thread keeps its connection open, since a new one takes longer than a sample does.
    if getattr(_own, "process", None) != os.getpid():
        _own.process, _own.session = os.getpid(), requests.Session()
    return _own.session.get(url, headers=headers, stream=True, timeout=60)


def _blocks(url: str, given: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """The bytes from `given` up to `stop`, or up to the end."""
    waits = iter(WAITS)
    while True:
        try:
            with _get(url, f"{given}-{stop - 1 if stop else ''}" if given or stop else None) as response:
                if response.status_code in range(400, 500) and response.status_code not in _PASSING:
                    raise Missing(f"The shard {url} is missing: its server answers {response.status_code}.")
                response.raise_for_status()
                # A server that knows no ranges starts over.
                at = given if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
                for block in response.iter_content(2**16):
                    if is_beyond := stop is not None and at + len(block) > stop:
                        block = block[: cast(int, stop) - at]
                    at += len(block)
                    if at > given:
                        yield block[given - at :]
                        given, waits = at, iter(WAITS)
                    if is_beyond:
                        break
                return
        except requests.RequestException as error:
            if (wait := next(waits, None)) is None:
                raise InputError(f"{url} cannot be read ({first_line(error)}). Check it, and try again.") from None
            time.sleep(wait)
