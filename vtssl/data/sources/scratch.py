"""Where files go that can be made again: for this process only, or cached for later ones."""

import glob
import hashlib
import io
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from PIL import Image

from vtssl.data.images.decoding import StoredImage, decode


def cache_folder() -> Path:
    return Path(os.environ.get("VTSSL_CACHE") or platformdirs.user_cache_dir("vtssl"))


def scratch_file(name: str) -> Path:
    """A new path in a folder that is deleted when the process ends."""
    return Path(tempfile.mkdtemp(dir=_scratch_folder().name), name)


def same_in_other_processes(path: Path) -> list[Path]:
    """The scratch files of this user's processes whose folder and name are those of `path`."""
    own = Path(_scratch_folder().name)
    folders = [folder for folder in own.parent.glob("vtssl-*") if _owner(folder) == _owner(own)]
    return [file for folder in folders for file in folder.glob(f"*/{path.parent.name}/{glob.escape(path.name)}")]


def _owner(path: Path) -> int | None:
    with suppress(OSError):
        return path.lstat().st_uid
    return None


def is_scratch(path: str) -> bool:
    """Whether a path came from `scratch_file`, and so means nothing to a later process."""
    return path.startswith(_scratch_folder().name + os.sep)


class StorePath(str):
    """The path of an `ImageStore`'s file, which is deleted once no record or image refers to this object."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class ImageStore:
    """A scratch file for images that cannot be read one at a time where they are, as in Parquet or a zip."""

    def __init__(self, name: str) -> None:
        self._path = scratch_file(name)
        self._container = StorePath(self._path)
        weakref.finalize(self._container, _delete, self._path, os.getpid())
        self._stored: dict[tuple[str | None, bytes], StoredImage] = {}

    def add(self, name: str | None, content: bytes) -> StoredImage:
        """An image with several captions is repeated in each of its rows, and stored once."""
        if (key := (name, hashlib.sha256(content).digest())) not in self._stored:
            with self._path.open("ab") as file:
                place = file.tell(), file.write(content)
            self._stored[key] = StoredImage(str(name or key[1].hex()[:16]), self._container, *place)
        return self._stored[key]

    def write(self, content: memoryview) -> StorePath:
        """Makes `content` the whole file, and returns its path."""
        self._path.write_bytes(content)
        return self._container

    def take(self, cell: Any) -> Any:
        """Stores the image if a table's cell holds one: bytes, a PIL image, an array, or Hugging Face's dictionary."""
        name, content = (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (None, cell)
        if content is not None and hasattr(content, "dtype") and content.ndim:
            if not (isinstance(content, np.ndarray) and content.dtype == np.uint8 and content.shape[2:] in ((), (3,))):
                raise TypeError(
                    f"the image is a {type(content).__name__} of {content.dtype} and shape {tuple(content.shape)}. "
                    "Pass a path, bytes, a PIL image, or a NumPy array of uint8 and shape (H, W, 3) or (H, W)"
                )
            content = Image.fromarray(content)
        if isinstance(content, Image.Image):
            decode(content).save(file := io.BytesIO(), "PNG", compress_level=1)
            content = file.getvalue()
        return self.add(name, content) if isinstance(content, bytes) else name or content


def _delete(path: Path, owner: int) -> None:
    # A forked worker may drop its copy of the records while its parent still reads the file.
    if os.getpid() == owner:
        shutil.rmtree(path.parent, ignore_errors=True)


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="vtssl-")
