"""The roles of a manifest's columns, and the record that a row of its cells makes."""

import html
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vtssl.data.images.decoding import StoredImage, is_image_name
from vtssl.data.records import Record, Row, document
from vtssl.data.sources.listing import Request
from vtssl.data.sources.readers import column_names
from vtssl.data.sources.readers.cells import captions_in, field_of, is_blank, phrase_of, text_of
from vtssl.data.sources.readers.column_names import asked_for, matching, named, of_one_series, preview
from vtssl.data.sources.readers.image_paths import ImageFolder, names_an_image
from vtssl.data.sources.readers.labels import LabelCell
from vtssl.data.sources.readers.templates import templates_of
from vtssl.data.sources.scratch import ImageStore
from vtssl.errors import InputError, did_you_mean

_TAG = re.compile(r"</?[a-z][^<>]*>", re.IGNORECASE)
_ANSWER = re.compile(r"\.(assistant|gpt)\b")


def _is_unlike(cell: Any, first: Any) -> bool:
    is_plain = isinstance(cell, str | int | float) and "://" not in str(cell)
    return is_plain and names_an_image(str(first)) and not any(map(names_an_image, re.split(r"[\s,;|'\"]+", str(cell))))


def needed_role(data: Request) -> str:
    return "image" if data.needs.images else "caption"


class Columns:
    """A header. `lacking` has a message for each column that is needed or was named, and is not there."""

    def __init__(self, names: Sequence[str], manifest: Path, data: Request, folder: ImageFolder | None = None) -> None:
        self.names, self.manifest, self.data = names, manifest, data
        self.folder = folder or ImageFolder(manifest, data)
        self.lacking: dict[object, str] = {}
        self.images = self._find("image")
        self.caption, self.label = (next(iter(self._find(role)), None) for role in ("caption", "label"))
        self.ids = column_names.id_positions(names, data)
        if data.is_for_training:
            self._check_named("group", "data.group_column")
        self.split = column_names.split_position(names, data)
        self.templates = [(own, [self._position(name) for name in own.columns]) for own in templates_of(data)]
        others = (n for n, name in enumerate(names) if name.strip() and n not in (*self.images, self.split))
        self.fields = {n: names[n].strip() for n in others} if data.wants_fields else {}

    def checked(self) -> "Columns":
        if self.lacking:
            raise InputError(next(iter(self.lacking.values())))
        return self

    def used(self) -> set[str]:
        """The names of the columns that have a role."""
        filled = (position for _, positions in self.templates for position in positions)
        every = (*self.images, self.caption, self.label, self.split, *self.ids, *filled)
        return {self.names[position] for position in every if position is not None}

    def _position(self, name: str) -> int | None:
        return next(iter(named(self.names, name)), None)

    def _find(self, role: str) -> list[int]:
        names, data = self.names, self.data
        if role == "caption" and data.caption_template:
            self._check_named(role, "data.caption_template")
            return []
        found, given = matching(names, role, data), asked_for(names, role, data)
        self._check_named(role, f"data.{role}_column", found)
        if not found and not given and role == needed_role(data):
            self.lacking[role] = (
                f"{self.manifest} has no column of {'image paths' if role == 'image' else 'texts'}, only "
                f"{preview(names)}. Name one with data.{role}_column."
            )
        series = of_one_series(names, found) if found and not given and role != "label" else []
        if role == "image" and series and {*found} <= {*series} and len({names[n] for n in series}) == len(series):
            return series + column_names.further_images(names)
        if len(found := list(dict.fromkeys(found + series))) <= max(1, len(given)):
            return found
        is_needed = data.needs.texts if role == "caption" else data.needs.labels or "." not in names[found[0]]
        if role != "image" and not (given or is_needed):
            return []
        both = " and ".join(names[position].strip() for position in found[:20])
        remedy = "Rename one." if len({*map(column_names.plain, (names[n] for n in found))}) == 1 and given else ""
        remedy = remedy or f"Choose one with data.{role}_column" + _OR_ALL.get(role, ".")
        raise InputError(f"{self.manifest}: the columns {both} could each hold the {role}. {remedy}")

    def _check_named(self, role: str, key: str, found: Sequence[int] = ()) -> None:
        inside = [column_names.plain(self.names[position]) for position in found]
        for name in asked_for(self.names, role, self.data):
            if not (named(self.names, name) or any(own.startswith(f"{column_names.plain(name)}.") for own in inside)):
                self.lacking[role, name] = (
                    f"{self.manifest} has no column {name}, only {preview(self.names)}."
                    f"{did_you_mean(name, self.names)} Check {key}."
                )


_OR_ALL = {"image": ", or name several with commas.", "caption": ", or use several in data.caption_template."}


class Line(NamedTuple):
    """A row of a manifest, before its cells are interpreted."""

    columns: Columns
    cells: Sequence[Any]
    place: str
    ids: Sequence[str] = ()

    def cell(self, position: int | None) -> Any:
        return self.cells[position] if position is not None and position < len(self.cells) else None

    def split(self) -> str:
        cell = self.cell(self.columns.split)
        return "" if cell is None else str(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell).strip()

    def images(self) -> list[Any]:
        """The names or the contents of its images, each once."""
        found: list[Any] = []
        for cell in map(self.cell, self.columns.images):
            # A column that was only guessed from its name, such as other_images, may hold a count.
            if found and not self.columns.data.image_column and _is_unlike(cell, found[0]):
                continue
            own = self.columns.folder.names(cell) if isinstance(cell, str) and self.columns.data.needs.images else cell
            found += [image for image in (own if isinstance(own, list) else [own]) if not is_blank(image)]
        are_names = len(found) > 1 and all(isinstance(image, str) for image in found)
        return list(dict.fromkeys(map(str.strip, found))) if are_names else found

    def for_each_of(self, images: int) -> Iterable["Line"]:
        """The line for each of its images. Where they come in one nested list with the captions, each has its own."""
        columns, position = self.columns, self.columns.caption
        if images < 2 or position is None or "." not in (name := columns.names[position]):
            return itertools.repeat(self)
        captions = cell if isinstance(cell := self.cell(position), list) else [cell]
        outer = columns.names[columns.images[0]].partition(".")[0]
        is_in_one_list = name.startswith(f"{outer}.") and not re.match(column_names.WRAPPER, name)
        is_chat = bool(_ANSWER.search(name))
        if is_in_one_list and len(captions) == images:
            cells = ([*self.cells[:position], own, *self.cells[position + 1 :]] for own in captions)
            return (self._replace(cells=own) for own in cells)
        if len(captions) > 1 if is_chat else is_in_one_list:
            raise InputError(
                f"{columns.manifest}, {self.place} has {images} images and {len(captions)} texts in {name}, and "
                "nothing says which go together. Give each image an entry of its own."
            )
        return itertools.repeat(self)

    def captions(self) -> list[str]:
        if self.columns.templates:
            made = (own.fill([phrase_of(self._text(n)) for n in where]) for own, where in self.columns.templates)
            return list(dict.fromkeys(filter(None, made)))
        return [] if self.columns.caption is None else captions_in(self._text(self.columns.caption))

    def label_cell(self) -> LabelCell:
        image = self.cell(next(iter(self.columns.images), None))
        has_caption = bool(self.columns.templates) or not is_blank(self.cell(self.columns.caption))
        name = image if image and isinstance(image, str) else self.place
        return LabelCell(self.place, name, self.cell(self.columns.label), has_caption)

    def row(self, name: Any, labels_in: Callable[[Any], list[str]], store: ImageStore | None) -> Row:
        """The row of one of its `images`. With a `store`, that may be the image itself."""
        columns, place = self.columns, self.place
        try:
            captions, labels = self.captions(), labels_in(self.cell(columns.label))
            if isinstance(name := store.take(name) if store else name, StoredImage):
                record = Record(name, captions, labels)
            # A column such as `file` may only say where a text is from, and then each row has labels of its own.
            elif columns.data.needs.images or (is_image_name(text_of(name).strip()) if labels else not is_blank(name)):
                record = Record(columns.folder.image(text_of(name), place), captions, labels)
            else:
                record = document(captions, labels, place)
        except TypeError as error:
            raise InputError(f"{columns.manifest}, {place}: {error}.") from None
        fields = {key: value for n, key in columns.fields.items() if (value := field_of(self.cell(n)))}
        return Row(place, record, self.ids, fields)

    def _text(self, position: int | None) -> Any:
        """A cell without its markup, if its column is one such as Shopify's Body (HTML)."""
        cell = self.cell(position)
        if position is not None and isinstance(cell, str) and "html" in self.columns.names[position].lower():
            return " ".join(html.unescape(_TAG.sub(" ", cell)).split())
        return cell
