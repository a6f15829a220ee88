"""Which columns of a manifest hold the image, the captions, the labels and the split."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from vtssl.data.images.decoding import StoredImage, is_image_name
from vtssl.data.records import Record, document
from vtssl.data.sources.listing import Request, Row
from vtssl.data.sources.readers.cells import captions_in, text_of
from vtssl.data.sources.readers.image_paths import ImageFolder
from vtssl.data.sources.readers.labels import LabelCell
from vtssl.data.sources.scratch import ImageStore
from vtssl.errors import InputError
from vtssl.settings.sections import Source

# Names as `plain` spells them. A later set counts only where no name of an earlier one is present.
USUAL_NAMES = {
    "image": (
        {"image", "img", "imagepath", "imgpath", "imagefile", "filename", "filepath", "path", "file"},
        {"imagename", "images", "photo", "picture"},
        {"imageid"},
    ),
    "caption": (
        {"caption", "captions", "text", "title", "description", "sentence", "sentences", "alttext"},
        {"comment", "txt"},
    ),
    "label": ({"label", "labels", "class", "classes", "category", "categories"},),
}

_SPLIT_COLUMNS = ({"split", "splits", "splitname", "datasplit"}, {"subset", "set", "partition"})


def plain(name: str) -> str:
    return re.sub(r"[\s_#-]", "", name.casefold())


def matching(names: Sequence[str], role: str, data: Request) -> list[int]:
    """The positions of the names that could be a role's column."""
    given = getattr(data, f"{role}_column")
    if names.count(given) == 1:
        return [names.index(given)]
    for wanted in [{plain(given)}] if given else USUAL_NAMES[role]:
        if found := [position for position, name in enumerate(names) if plain(name) in wanted]:
            return found
    return []


def split_position(names: Sequence[str], data: Source) -> int | None:
    given = data.split_column
    for wanted in _SPLIT_COLUMNS if given == Source.split_column else [{plain(given)}] if given else ():
        if found := [position for position, name in enumerate(names) if plain(name) in wanted]:
            return found[0]
    return None


def needed_role(data: Request) -> str:
    return "image" if data.needs.images else "caption"


class Columns:
    """The roles of a header's columns. `strict` refuses one that lacks a column that is needed or was named."""

    def __init__(self, names: Sequence[str], manifest: Path, data: Request, strict: bool = True) -> None:
        self.names = names
        self._manifest, self._data, self._folder = manifest, data, ImageFolder(manifest, data)
        self.image, self.caption, self.label = (self.find(role, data, strict) for role in USUAL_NAMES)
        self._split = split_position(names, data)
        self.has_split = self._split is not None

    def used(self) -> list[str]:
        """The names of the columns that have a role."""
        return [self.names[n] for n in (self.image, self.caption, self.label, self._split) if n is not None]

    def split(self, cells: Sequence[Any]) -> str:
        cell = _cell(cells, self._split)
        return "" if cell is None else str(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell).strip()

    def for_each_image(self, cells: Sequence[Any]) -> list[Sequence[Any]]:
        """A row once for each image in its cell. Where images are not needed, that would only repeat its text."""
        cell = _cell(cells, self.image)
        images = self._folder.names(cell) if isinstance(cell, str) and self._data.needs.images else cell
        if self.image is None or not isinstance(images, list) or images == [cell]:
            return [cells]
        images = [image for image in images if (image.strip() if isinstance(image, str) else image is not None)]
        images = images if self._data.needs.images else images[:1]
        return [[*cells[: self.image], image, *cells[self.image + 1 :]] for image in images or [None]]

    def label_cell(self, cells: Sequence[Any], place: str) -> LabelCell:
        image, caption = _cell(cells, self.image), _cell(cells, self.caption)
        has_caption = bool(caption.strip() if isinstance(caption, str) else caption not in (None, []))
        return LabelCell(
            place, image if image and isinstance(image, str) else place, _cell(cells, self.label), has_caption
        )

    def image_path(self, cells: Sequence[Any]) -> str:
        return name.strip().replace("\\", "/") if isinstance(name := _cell(cells, self.image), str) else ""

    def row(
        self, cells: Sequence[Any], place: str, labels_in: Callable[[Any], list[str]], store: ImageStore | None
    ) -> Row:
        """The record in a row of cells. With a `store`, the image's cell may hold the image itself."""
        name, captions, labels = (_cell(cells, position) for position in (self.image, self.caption, self.label))
        try:
            captions = [] if self.caption is None else captions_in(captions)
            labels = labels_in(labels)
            if isinstance(name := store.take(name) if store else name, StoredImage):
                return Row(place, Record(name, captions, labels))
            # A column such as `file` may only say where a text is from, and then each row has labels of its own.
            name = text_of(name).strip()
            if not (self._data.needs.images or (is_image_name(name) if labels else name)):
                return Row(place, document(captions, labels, place))
            return Row(place, Record(self._folder.image(name, place), captions, labels))
        except TypeError as error:
            raise InputError(f"{self._manifest}, {place}: {error}.") from None

    def find(self, role: str, data: Request, strict: bool) -> int | None:
        found, given = matching(self.names, role, data), getattr(data, f"{role}_column")
        if found and role == "caption" and not given:
            # Such as caption2, or caption.1, as pandas renames a repeated column.
            further = re.compile(rf"{plain(self.names[found[0]])}\.?\d+")
            found += [position for position, name in enumerate(self.names) if further.fullmatch(plain(name))]
        if len(found) > 1:
            both = " and ".join(self.names[position].strip() for position in found)
            remedy = "Rename one." if given else f"Choose one with data.{role}_column."
            raise InputError(f"{self._manifest}: the columns {both} could each hold the {role}. {remedy}")
        if not found and strict and (given or role == needed_role(data)):
            raise InputError(
                f"{self._manifest} has no column {given or ('of image paths' if role == 'image' else 'of texts')}, "
                f"only {preview(self.names)}. "
                f"Name one with data.{role}_column."
            )
        return found[0] if found else None


def _cell(cells: Sequence[Any], position: int | None) -> Any:
    return cells[position] if position is not None and position < len(cells) else None


def preview(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:30]) for name in list(names)[:12]) or "an empty row"
