"""Karpathy's split files for COCO and Flickr. restval counts as train."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vtssl.data.records import Record
from vtssl.data.sources.listing import Listing, Request, Row, SplitReaders
from vtssl.data.sources.readers.columns import image_folder, named_image, texts
from vtssl.errors import InputError

_SPLITS = {"train": "train", "restval": "train", "val": "val", "test": "test"}


def fits(content: dict[str, Any]) -> bool:
    images = content.get("images")
    return isinstance(images, list) and any(isinstance(image, dict) and "sentences" in image for image in images)


def read(images: list[Any], path: Path, data: Request) -> SplitReaders:
    rows: dict[str, list[Row]] = {}
    for split, row in _rows(images, path, image_folder(path, data)):
        rows.setdefault(split, []).append(row)
    return {
        split: partial(Listing, f"{path} ({split})", rows[split]) for split in ("train", "val", "test") if split in rows
    }


def _rows(images: list[Any], path: Path, folder: str) -> Iterator[tuple[str, Row]]:
    for number, image in enumerate(images, start=1):
        place = f"image {number}"
        try:
            name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
            captions = texts([sentence["raw"] for sentence in image["sentences"]])
            split = image.get("split", "train").strip().lower()
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{path}, {place} needs a filename, and sentences that each have a raw text.") from None
        if split not in _SPLITS:
            raise InputError(f"{path}, {place}: the split is {split!r}, but must be one of {', '.join(_SPLITS)}.")
        yield _SPLITS[split], Row(place, Record(named_image(name, folder, place), captions))
