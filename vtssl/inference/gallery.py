"""The images that a search or a classification is about, and what results call them."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vtssl.console import log
from vtssl.data.images.decoding import BadImage, StoredImage, decode, is_image_name
from vtssl.data.records import Fields, Record, Records, Row, Strings
from vtssl.data.sources.formats import READERS, open_source
from vtssl.data.sources.grouping import find_groups
from vtssl.data.sources.listing import AlsoVal, Request
from vtssl.data.sources.readers import coco, folders
from vtssl.data.sources.scratch import is_scratch
from vtssl.data.sources.shards.catalogue import DESCRIPTION
from vtssl.errors import InputError
from vtssl.inference.embedder import Encoder
from vtssl.inference.extraction import Extracted, extract
from vtssl.inference.filters import Filter, Where
from vtssl.registry import Needs
from vtssl.settings.sections import Source

Images = str | os.PathLike[str] | Image.Image | Iterable[str | os.PathLike[str] | Image.Image]
GalleryImage = StoredImage | Image.Image


class Hit(NamedTuple):
    row: int
    score: float


class Gallery(NamedTuple):
    source: str
    images: list[GalleryImage]
    table: Strings | None = None
    """If the source has other columns, those of each image as JSON, which takes far less memory than dictionaries."""
    chosen: np.ndarray | None = None
    """A mask of the images that pass a filter, if there is one."""
    records: Records | None = None
    """Those of the rows that have ids or captions, from which groups follow."""
    reading: str = ""
    """Stands for the source and the way it was read. A list has none."""

    def groups(self) -> np.ndarray:
        """A number for each image, which those of one product or other group share."""
        groups = -np.arange(len(self.images))
        if self.records:
            records = self.records.merged()
            rows = {image: row for row, image in enumerate(self.images)}
            own = np.array([rows[records.image(row)] for row in range(len(records))])
            records.pictures = own + 1
            find_groups(records, by_captions=True)
            groups[own] = records.groups
        return groups

    def fields(self, row: int) -> Fields:
        return json.loads(self.table[row] or "{}") if self.table else {}

    def name(self, row: int) -> str | Image.Image:
        """A file's path, or where an image lies in a shard or table. A PIL image stands for itself."""
        image = self.images[row]
        if isinstance(image, Image.Image):
            return image
        if image.size >= 0:
            return f"{image.name} in {self.source}" if is_scratch(image.container) else str(image)
        return str(image.file() if image.exists() else image)

    def results(self, hits: Iterable[Hit]) -> list[dict[str, Any]]:
        return [
            {"image": self.name(row), "score": score} | ({"fields": self.fields(row)} if self.table else {})
            for row, score in hits
        ]

    def extract(
        self, encoder: Encoder, rows: list[int] | None = None, title: str = "Encoding images"
    ) -> Iterator[Extracted]:
        """Encodes `rows`, or else all images. One that cannot be read is named in a warning, and left out."""
        chosen, readable = np.arange(len(self.images)) if rows is None else np.array(rows, int), 0

        def warn(place: int, error: BadImage) -> None:
            name = self.name(row := chosen[place])
            log.warning(
                f"{BadImage(name if isinstance(name, str) else f'at index {row}', error.reason)} It is left out."
            )

        for places, z in extract(encoder, map(self.images.__getitem__, chosen), warn, None, title, len(chosen)):
            readable += len(places)
            yield Extracted(chosen[places], z)
        if rows is None and self.images and not readable:
            raise self.none_readable()

    def captions(self, captioner: Encoder) -> list[dict[str, Any]]:
        written = (pair for block in self.extract(captioner, title="Captioning") for pair in zip(*block, strict=True))
        return [{"image": self.name(row), "caption": caption} for row, caption in written]

    def none_readable(self) -> InputError:
        is_manifest = Path(self.source).is_file() and self.name(0) != str(Path(self.source))
        remedy = " If its paths start from another folder, set data.images." if is_manifest else ""
        return InputError(f"No image of {self.source} can be read.{remedy}")


def open_gallery(
    images: Images | None, data: Source | None = None, key: str = "images", where: Where | None = None
) -> Gallery:
    """Lists a source, or takes a list of paths and PIL images. `key` is the argument's name, for messages."""
    if isinstance(images, str | os.PathLike):
        if not (source := os.path.expanduser(images)):  # noqa: PTH111, as Path would spoil a URL.
            raise InputError(f"{key} is empty. Name a folder, an image, a manifest or shards.")
        return _of_source(source, data or Source(), key, Filter(where) if where else None)
    if where:
        Filter(where).check("A list of images", False)
    if not isinstance(images, Image.Image | Iterable):
        raise InputError(f"{key} is {images!r}. Pass the path of a source, or a list of paths and PIL images.")
    return Gallery("the list", [_taken(image) for image in ([images] if isinstance(images, Image.Image) else images)])


def _of_source(source: str, data: Source, key: str, wanted: Filter | None) -> Gallery:
    request = Request.of(replace(data, split_column=None), Needs(images=True), wants_fields=True)
    reading = ascii([os.path.realpath(source), data.images, data.image_column, data.format, data.year])
    if not (files := _image_files(source, request)):
        return _of_rows(source, request, key, wanted)._replace(reading=reading)
    if wanted:
        wanted.check(source, False)
    return Gallery(source, files, reading=reading)


def _of_rows(source: str, data: Request, key: str, wanted: Filter | None) -> Gallery:
    """An image that is in several rows gets the columns of the first of them that passes the filter."""
    parts = [read for read in open_source(source, data, key).values() if not isinstance(read, AlsoVal)]
    found, table, passed = dict[GalleryImage, int](), Strings(), dict[int, str]()

    def related() -> Iterator[Row]:
        for row in chain.from_iterable(read().checked_rows() for read in parts):
            image, captions, labels = row.record
            fields = json.dumps(row.fields, ensure_ascii=False) if row.fields else ""
            if (number := found.setdefault(image, len(found))) == len(table):
                table.append(fields)
            if wanted and wanted.passes(row.fields):
                passed.setdefault(number, fields)
            if data.group_column and (row.ids or captions):
                yield Row("", Record(image, () if row.ids else captions, labels), row.ids)

    records, chosen = Records(source, related()), None
    if not found:
        raise InputError(f"{source} holds no image. Name a folder of images, an image, a manifest or shards.")
    if wanted:
        wanted.check(source, bool(passed))
        chosen, table = np.isin(np.arange(len(found)), list(passed)), Strings()
        for number in range(len(found)):
            table.append(passed.get(number, ""))
    return Gallery(source, list(found), table if table.data else None, chosen, records)


def _taken(image: object) -> GalleryImage:
    if isinstance(image, str | os.PathLike):
        return StoredImage(os.path.expanduser(image), "")  # noqa: PTH111
    if not isinstance(image, Image.Image):
        raise InputError(f"An image must be a path or a PIL image, not {type(image).__name__}.")
    # Pillow reads an opened file lazily, which is not safe from two threads. A bad one is reported when it is used.
    with suppress(BadImage):
        decode(image)
    return image


def _image_files(source: str, data: Request) -> list[GalleryImage]:
    """One image, or those of a folder, unless something asks for it to be read as anything else.

    Not through the readers, which would refuse folders that make no sense as splits or classes.
    """
    if (path := Path(source)).is_file():
        return [StoredImage(source, "")] if is_image_name(source) else []
    other_format = data.format and READERS.get(data.format) is not folders.read
    if not path.is_dir() or other_format or data.year or data.images or data.image_column:
        return []
    files = () if (path / DESCRIPTION).exists() else folders.image_files(path, not coco.fits(path, data), False)
    return [StoredImage(name, source) for name, _ in files]
