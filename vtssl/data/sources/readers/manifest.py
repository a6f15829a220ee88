"""What all manifests share, whatever their format: a column or the images' folders may divide them into splits."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vtssl.data.records import Row
from vtssl.data.sources.listing import Listing, Request, SplitReaders
from vtssl.data.sources.readers.columns import Columns, Line
from vtssl.data.sources.readers.image_paths import ImageFolder
from vtssl.data.sources.readers.labels import LabelColumn
from vtssl.data.sources.readers.nested import flattened
from vtssl.data.sources.readers.products import Products
from vtssl.data.sources.scratch import ImageStore
from vtssl.data.sources.split_names import FolderSplits, may_name_a_split, split_of, splits_in, splits_of_column
from vtssl.errors import InputError

_ROWS_LOOKED_AT = 5

# Gives the split of one image of a line.
Division = Callable[[Line, Any], str | None]


class Manifest(NamedTuple):
    path: Path
    lines: Callable[[], Iterable[Line]]
    """Reads the file anew each time, so that no split has to be held in memory."""
    may_have_split_column: Callable[[], bool]
    """A quick look, which spares most manifests a second pass."""
    holds_images: bool = False
    classes: Sequence[str] = ()

    def splits(self, data: Request) -> SplitReaders:
        products = Products(self.lines, data)
        whole = self._replace(lines=products.lines)
        labels = LabelColumn(self.path, lambda: map(Line.label_cell, whole.lines()), data)
        listing = partial(whole._listing, labels, products)
        if data.finds_splits:
            for found, split in whole._divisions(data):
                if found:
                    return {name: partial(listing, split, name) for name in found}
        return {"train": partial(listing, lambda *_: None, None)}

    def _by_image(self) -> Iterator[tuple[Line, Any]]:
        """A line once for each of its images. Where images are not needed, that would only repeat its text."""
        for line in self.lines():
            images, data = line.images(), line.columns.data
            images = images if data.needs.images else images[:1]
            if len(images) > 1 and data.group_column and not line.ids:
                names = [image if isinstance(image, str) else f"{self.path} {line.place}" for image in images]
                line = line._replace(ids=[ascii([line.columns.folder.path, *names])])
            yield from zip(line.for_each_of(len(images)), images or [None], strict=False)

    def _divisions(self, data: Request) -> Iterator[tuple[list[str], Division]]:
        """For each way to divide the rows, the splits that it gives, and the function that gives a row's."""
        is_named = data.split_column != Request.split_column
        has_column = any(map(has_split, self.lines())) if is_named else self.may_have_split_column()
        if is_named and not has_column and data.is_for_training:
            raise InputError(f"{self.path} has no column {data.split_column}. Check data.split_column.")
        if has_column:
            cells = ((line.place, line.split()) for line in self.lines())
            yield splits_of_column(cells, str(self.path), data), lambda line, _: split_of(line.split())
        # A file such as train.csv is a split itself, whichever folders its images come from.
        first = (_path(image) for _, image in itertools.islice(self._by_image(), _ROWS_LOOKED_AT))
        if len(splits_in(self.path.stem)) != 1 and any(map(may_name_a_split, first)):
            folders = FolderSplits((_path(image) for _, image in self._by_image()), str(self.path))
            yield folders.found, lambda _, image: folders.split(_path(image))

    def _listing(self, labels: LabelColumn, products: Products, split: Division, wanted: str | None) -> Listing:
        def rows(with_labels: bool) -> Iterator[Row]:
            store = ImageStore(self.path.name or "images") if self.holds_images else None
            labels_in = partial(labels.names, are_asked_for=with_labels)
            for line, image in self._by_image():
                if split(line, image) == wanted:
                    yield line.row(image, labels_in, store)
            products.release()
            if not with_labels:
                labels.release()

        plain = Listing(f"{self.path} ({wanted})" if wanted else str(self.path), rows(False), self.classes)
        return plain._replace(with_labels=lambda: plain._replace(rows=rows(True)))


def entry_lines(entries: Iterable[tuple[str, Any]], path: Path, data: Request) -> Iterator[Line]:
    """The rows of dictionaries, each given with its place in the source."""
    headers, folder = dict[tuple[str, ...], Columns](), ImageFolder(path, data)
    for place, entry in entries:
        if not isinstance(entry, dict | None):
            raise InputError(f'{path}, {place} should be an object, such as {{"image": "a.jpg", "caption": "a dog"}}.')
        if entry and (flat := flattened(entry)):
            if (keys := tuple(flat)) not in headers:
                headers[keys] = Columns(keys, path, data, folder)
            yield Line(headers[keys], list(flat.values()), place)
    # An entry may leave out what is empty, but some entry must have each column.
    for column, message in next((first.lacking for first in headers.values()), {}).items():
        if all(column in columns.lacking for columns in headers.values()):
            raise InputError(message)


def has_split(line: Line) -> bool:
    return line.columns.split is not None


def _path(image: Any) -> str:
    return image.strip().replace("\\", "/") if isinstance(image, str) else ""
