"""Folders of images: plain, with a .txt or .caption file beside each, or in a folder for each class."""

import itertools
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from vtssl.console import log
from vtssl.data.images.decoding import StoredImage, is_image_name
from vtssl.data.records import Record, Row
from vtssl.data.sources.listing import Listing, Request, SplitReaders
from vtssl.data.sources.readers.text import read_lines
from vtssl.data.sources.split_names import FolderSplits
from vtssl.errors import InputError

# The thumbnails, snapshots and deleted files of Synology's and QNAP's servers, and of Windows.
_OF_THE_SYSTEM = {"@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "$recycle.bin"}
_OF_THE_SYSTEM |= {"system volume information", "lost+found"}
_NFC = partial(unicodedata.normalize, "NFC")


def read(folder: Path, data: Request) -> SplitReaders:
    """A folder at any depth may name a split, as in cats/train and cats/test."""
    files = list(image_files(folder))
    folders = FolderSplits((name for name, _ in files if data.finds_splits), str(folder))

    def listing(split: str | None) -> Listing:
        def of_split(wanted: str | None) -> list[tuple[str, str | None]]:
            return [(name, text) for name, text in files if not split or folders.split(name) == wanted]

        def class_of(name: str) -> str:
            return folders.class_of(name) if split else name[: max(0, name.find("/"))]

        labelled = _is_by_class(folder, {name: (class_of(name), text) for name, text in of_split("train")}, data)

        def row(name: str, text: str | None) -> Row:
            lines = read_lines(folder / text, data.encoding) if text and data.format != "images" else ()
            labels = [class_of(name)] if labelled and class_of(name) else []
            return Row(name, Record(StoredImage(name, str(folder)), [line for line in lines if line.strip()], labels))

        return Listing(f"{folder} ({split})" if split else str(folder), itertools.starmap(row, of_split(split)))

    return {split or "train": partial(listing, split) for split in folders.found or [""]}


def visible_files(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder from `folder` down, as a prefix, with its files, in an order that is the same anywhere."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}).")

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(
            name for name in folders if is_visible(name) and Path(parent, name).resolve() not in visited
        )
        yield "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts), sorted(filter(is_visible, files))


def image_files(folder: Path, warn: bool = True, warn_if_none: bool = True) -> Iterator[tuple[str, str | None]]:
    """Each image below `folder` and its caption file, as relative paths."""
    endings, has_images = Counter[str](), False
    for above, files in visible_files(folder):
        # Where an image has both, the .txt counts.
        listed = [name for ending in (".caption", ".txt") for name in files if name.lower().endswith(ending)]
        texts = {_NFC(name.rpartition(".")[0]): above + name for name in listed}
        texts = {stem.casefold(): text for stem, text in texts.items()} | texts
        images = list(filter(is_image_name, files))
        unused, has_images = {above + name for name in set(files).difference(images)}, has_images or bool(images)
        for name in images:
            text = _caption_file(name, texts) if texts else None
            unused.discard(text or "")
            yield above + name, text
        endings.update(Path(name).suffix.lower() or "with no ending" for name in unused)
    if endings and warn and (has_images or warn_if_none):
        counts = ", ".join(f"{count} {ending}" for ending, count in endings.most_common(8))
        log.warning(
            f"Files in {folder} that are neither images of a known ending nor their captions are passed over: {counts}."
        )


def _caption_file(image: str, texts: dict[str, str]) -> str | None:
    stem = (whole := _NFC(image)).rpartition(".")[0]
    return next(filter(None, map(texts.get, (whole, stem, whole.casefold(), stem.casefold()))), None)


def is_visible(name: str) -> bool:
    """Whether a name is not hidden. macOS leaves a ._ file beside each image, and a __MACOSX folder in each zip."""
    return not name.startswith(".") and name != "__MACOSX" and name.lower() not in _OF_THE_SYSTEM


def _is_by_class(folder: Path, files: dict[str, tuple[str, str | None]], data: Request) -> bool:
    """`files` has the subfolder and the caption file of each image."""
    subfolders = {subfolder for subfolder, _ in files.values() if subfolder}
    strays = [name for name, (subfolder, _) in files.items() if not subfolder]
    captioned = sum(text is not None for _, text in files.values())
    # Captioned images are often split into folders that mean nothing.
    if data.format != "classes" and (data.format or len(subfolders) < 2 or captioned > len(files) / 2):
        return False
    if strays:
        raise InputError(
            f"{folder} has a folder for each class, but {strays[0]} is in none. Move it; "
            "or, if the folders are not classes, set data.format to sidecar or images."
        )
    if len(subfolders) < 2:
        raise InputError(f"data.format is classes, so the images of {folder} must be in two or more folders.")
    if captioned and data.format is None:
        raise InputError(
            f"Only {captioned} of the {len(files)} images of {folder} have captions. Set data.format to sidecar "
            "to train on those, or remove them to train on the names of the folders."
        )
    return True
