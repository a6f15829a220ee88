"""Shards behind URLs. A broken connection is taken up again where it broke."""

import io
import shutil
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from vtssl.data.sources.scratch import scratch_file
from vtssl.errors import InputError, first_line

# Seconds before each further try. They start over whenever bytes arrive.
WAITS = (0, 1, 4, 15)

_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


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
    path = scratch_file(Path(urlsplit(url).path).name)
    with path.open("wb") as file:
        shutil.copyfileobj(RemoteFile(url), file)
    return path


def _blocks(url: str) -> Iterator[bytes]:
    given, waits = 0, iter(WAITS)
    while True:
        try:
            headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={given}-"} if given else {})
            with requests.get(url, headers=headers, stream=True, timeout=60) as response:
                if response.status_code in range(400, 500) and response.status_code not in _PASSING:
                    raise Missing(f"The shard {url} is missing: its server answers {response.status_code}.")
                response.raise_for_status()
                # A server that knows no ranges starts over.
                at = given if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
                for block in response.iter_content(2**16):
                    at += len(block)
                    if at > given:
                        yield block[given - at :]
                        given, waits = at, iter(WAITS)
                return
        except requests.RequestException as error:
            if (wait := next(waits, None)) is None:
                raise InputError(f"{url} cannot be read ({first_line(error)}). Check it, and try again.") from None
            time.sleep(wait)
