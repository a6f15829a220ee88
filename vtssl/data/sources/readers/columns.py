"""Which columns of a manifest hold the image, the captions and the labels, and what their cells mean."""

import ast
import math
import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vtssl.data.images.decoding import StoredImage, is_image_name
from vtssl.data.records import Record, document
from vtssl.data.sources.listing import Request, Row
from vtssl.data.sources.scratch import ImageStore
from vtssl.errors import InputError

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


_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[,\s]*)+\]")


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


def needed_role(data: Request) -> str:
    return "image" if data.needs.images else "caption"


class Columns:
    """The roles of a header's columns. `strict` refuses one that lacks a column that is needed or was named."""

    def __init__(self, names: Sequence[str], manifest: Path, data: Request, strict: bool = True) -> None:
        self.names = names
        self._manifest = manifest
        self._folder = image_folder(manifest, data)
        self._separator = data.label_separator
        self._reads_images = data.needs.images
        self.image, self.caption, self.label = (self.find(role, data, strict) for role in USUAL_NAMES)

    def row(self, cells: Sequence[Any], place: str, store: ImageStore | None = None) -> Row:
        """The record in a row of cells. With a `store`, the image's cell may hold the image itself."""
        name, captions, labels = (
            cells[position] if position is not None and position < len(cells) else None
            for position in (self.image, self.caption, self.label)
        )
        try:
            captions = [] if self.caption is None else _captions(captions)
            labels = label_names(labels, self._separator)
            if isinstance(name := store.take(name) if store else name, StoredImage):
                return Row(place, Record(name, captions, labels))
            # A column such as `file` may only say where a text is from, and then each row has labels of its own.
            name = _text(name).strip()
            if not (self._reads_images or (is_image_name(name) if labels else name)):
                return Row(place, document(captions, labels, place))
            return Row(place, Record(named_image(name, self._folder, place), captions, labels))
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


def image_folder(manifest: Path, data: Request) -> str:
    return data.images or str(manifest.parent)


def named_image(name: str, folder: str, place: str) -> StoredImage:
    name = name.strip().replace("\\", "/")
    if not name:
        return StoredImage(f"(no name in {place})", folder)
    return StoredImage(name if "://" in name else posixpath.normpath(name), folder)


def texts(cell: Any) -> list[str]:
    """The texts in a cell, which holds one or a list of them."""
    return [_text(item) for item in cell] if isinstance(cell, list) else [_text(cell)]


def label_names(cell: Any, separator: str | None) -> list[str]:
    if cell is None:
        return []
    if isinstance(cell, str) and separator:
        if listed := re.fullmatch(r"\[(.*)\]|\{(.*)\}", cell.strip(), re.DOTALL):
            inner = listed[1] or listed[2] or ""
            if _PRINTED_LIST.fullmatch(f"[{inner}]"):
                cell = _captions(f"[{inner}]")
            else:
                cell = inner.split("," if "," in inner or re.search(r"[^\d\s.]", inner) else None)
        else:
            cell = re.split(f"[{re.escape(separator)}]", cell)
    names = [re.sub(r"^(\d+)\.0?$", r"\1", name.strip()) for name in texts(cell) if name.strip()]
    if len(names) > 2 and set(names) <= {"0", "1"}:
        raise TypeError("the labels are a row of 0 and 1. List the names of an image's classes instead")
    return names


def preview(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:30]) for name in list(names)[:12]) or "an empty row"


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    raise TypeError(f"expected text, but found a {type(value).__name__}")


def _captions(cell: Any) -> list[str]:
    """A cell's captions. pandas writes a list as Python prints it, and an array as NumPy does, with no commas."""
    if isinstance(cell, str) and cell.startswith("[") and _PRINTED_LIST.fullmatch(cell):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    return texts(cell)
