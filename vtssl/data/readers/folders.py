"""Folders of images: plain, with a .txt of captions beside each, or in a folder for each class."""

import os
from collections.abc import Iterator
from pathlib import Path

from vtssl.config import Data
from vtssl.data.images import StoredImage, is_image_name
from vtssl.data.listing import Listing, Parts, Row
from vtssl.data.readers.text import read_lines
from vtssl.data.records import Record
from vtssl.errors import InputError


def read(folder: Path, data: Data) -> Parts:
    return {"train": lambda: _listing(folder, data)}


def image_files(folder: Path) -> Iterator[tuple[str, str | None]]:
    """Each image below `folder` and its caption file, as relative paths, in an order that is the same anywhere."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}).")

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(
            name for name in folders if is_visible(name) and Path(parent, name).resolve() not in visited
        )
        above = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        texts = {name[:-4]: above + name for name in files if name.lower().endswith(".txt")}
        for name in sorted(filter(is_image_name, filter(is_visible, files))):
            yield above + name, texts.get(name) or texts.get(name.rpartition(".")[0])


def is_visible(name: str) -> bool:
    """macOS leaves a ._ file beside each image that it copies, and a __MACOSX folder in each zip."""
    return not name.startswith(".") and name != "__MACOSX"


def _listing(folder: Path, data: Data) -> Listing:
    files = list(image_files(folder))
    subfolders = {name.partition("/")[0] if "/" in name else None for name, _ in files}
    by_class = None not in subfolders and len(subfolders) > 1
    if data.format == "classes" and not by_class:
        raise InputError(f"data.format is classes, so every image of {folder} must be in one of two or more folders.")
    # Captioned images are often split into folders that mean nothing.
    labelled = data.format == "classes" or (data.format is None and by_class and not any(text for _, text in files))

    def row(name: str, text: str | None) -> Row:
        lines = read_lines(folder / text, data.encoding) if text and data.format != "images" else ()
        labels = [name.partition("/")[0]] if labelled else []
        return Row(name, Record(StoredImage(name, str(folder)), [line for line in lines if line.strip()], labels))

    return Listing(str(folder), (row(name, text) for name, text in files))
