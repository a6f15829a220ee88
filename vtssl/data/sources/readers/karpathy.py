"""Karpathy's split files for COCO and Flickr. restval counts as train."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vtssl.data.records import Record
from vtssl.data.sources.listing import Listing, Request, Row, SplitReaders
from vtssl.data.sources.readers.cells import texts
from vtssl.data.sources.readers.image_paths import ImageFolder
from vtssl.data.sources.split_names import SPLITS, split_of
from vtssl.errors import InputError


def fits(content: dict[str, Any]) -> bool:
    images = content.get("images")
    return isinstance(images, list) and any(isinstance(image, dict) and "sentences" in image for image in images)


def read(images: list[Any], path: Path, data: Request) -> SplitReaders:
    rows: dict[str, list[Row]] = {}
    for split, row in _rows(images, path, ImageFolder(path, data)):
        rows.setdefault(split, []).append(row)
    return {split: partial(Listing, f"{path} ({split})", rows[split]) for split in SPLITS if split in rows}


def _rows(images: list[Any], path: Path, folder: ImageFolder) -> Iterator[tuple[str, Row]]:
    for number, image in enumerate(images, start=1):
        place = f"image {number}"
        try:
            name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
            captions = texts([sentence["raw"] for sentence in image["sentences"]])
            split = image.get("split", "train").strip().lower()
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{path}, {place} needs a filename, and sentences that each have a raw text.") from None
        if not (known := split_of(split)):
            raise InputError(f"{path}, {place}: the split is {split!r}, but must be one of train, restval, val, test.")
        yield known, Row(place, Record(folder.image(name, place), captions))
