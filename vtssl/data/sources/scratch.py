"""Where files go that can be made again: for this process only, or cached for later ones."""

import os
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import pooch

from vtssl.data.images.decoding import StoredImage


def cache_folder() -> Path:
    return Path(os.environ.get("VTSSL_CACHE") or pooch.os_cache("vtssl"))


def scratch_file(name: str) -> Path:
    """Deleted when the process ends."""
    return Path(tempfile.mkdtemp(dir=_scratch_folder().name), name)


def gathered(name: str, images: Iterable[tuple[str, bytes]]) -> list[StoredImage]:
    """Named image files, stored one after another in a scratch file."""
    path = scratch_file(name)
    with path.open("wb") as file:
        return [StoredImage(image, str(path), file.tell(), file.write(content)) for image, content in images]


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="vtssl-")
