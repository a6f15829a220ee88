"""Where files go that can be made again: for this process only, or cached for later ones."""

import os
import tempfile
from functools import cache
from pathlib import Path

import pooch


def cache_folder() -> Path:
    return Path(os.environ.get("VTSSL_CACHE") or pooch.os_cache("vtssl"))


def scratch_file(name: str) -> Path:
    """Deleted when the process ends."""
    return Path(tempfile.mkdtemp(dir=_scratch_folder().name), name)


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="vtssl-")
