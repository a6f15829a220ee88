"""What all manifests share, whatever their format: a column or the images' folders may divide them into splits."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vtssl.data.sources.listing import Listing, Request, Row, SplitReaders
from vtssl.data.sources.readers.columns import Columns
from vtssl.data.sources.readers.labels import LabelColumn
from vtssl.data.sources.scratch import ImageStore
from vtssl.data.sources.split_names import FolderSplits, may_name_a_split, split_of, splits_in, splits_of_column
from vtssl.errors import InputError

_ROWS_LOOKED_AT = 5


class Line(NamedTuple):
    """A row of a manifest, before its cells are interpreted."""

    columns: Columns
    cells: Sequence[Any]
    place: str


class Manifest(NamedTuple):
    path: Path
    lines: Callable[[], Iterable[Line]]
    """Reads the file anew each time, so that no split has to be held in memory."""
    may_have_split_column: Callable[[], bool]
    """A quick look, which spares most manifests a second pass."""
    holds_images: bool = False
    classes: Sequence[str] = ()

    def splits(self, data: Request) -> SplitReaders:
        labels = LabelColumn(self.path, lambda: (c.label_cell(cells, place) for c, cells, place in self.lines()), data)
        if data.finds_splits:
            for found, split in self._divisions(data):
                if found:
                    return {name: partial(self._listing, labels, split, name) for name in found}
        return {"train": partial(self._listing, labels, lambda _: None, None)}

    def _by_image(self) -> Iterator[Line]:
        for columns, cells, place in self.lines():
            for own in columns.for_each_image(cells):
                yield Line(columns, own, place)

    def _divisions(self, data: Request) -> Iterator[tuple[list[str], Callable[[Line], str | None]]]:
        """For each way to divide the rows, the splits that it gives, and the function that gives a row's."""
        is_named = data.split_column != Request.split_column
        has_column = any(line.columns.has_split for line in self.lines()) if is_named else self.may_have_split_column()
        if is_named and not has_column and data.is_for_training:
            raise InputError(f"{self.path} has no column {data.split_column}. Check data.split_column.")
        if has_column:
            cells = ((line.place, _split_cell(line)) for line in self.lines())
            yield splits_of_column(cells, str(self.path), data), lambda line: split_of(_split_cell(line))
        # A file such as train.csv is a split itself, whichever folders its images come from.
        first = map(_path, itertools.islice(self._by_image(), _ROWS_LOOKED_AT))
        if len(splits_in(self.path.stem)) != 1 and any(map(may_name_a_split, first)):
            folders = FolderSplits(map(_path, self._by_image()), str(self.path))
            yield folders.found, lambda line: folders.split(_path(line))

    def _listing(self, labels: LabelColumn, split: Callable[[Line], str | None], wanted: str | None) -> Listing:
        def rows(with_labels: bool) -> Iterator[Row]:
            store = ImageStore(self.path.name or "images") if self.holds_images else None
            labels_in = partial(labels.names, are_asked_for=with_labels)
            for line in self._by_image():
                if split(line) == wanted:
                    yield line.columns.row(line.cells, line.place, labels_in, store)
            if not with_labels:
                labels.release()

        plain = Listing(f"{self.path} ({wanted})" if wanted else str(self.path), rows(False), self.classes)
        return plain._replace(with_labels=lambda: plain._replace(rows=rows(True)))


def _split_cell(line: Line) -> str:
    return line.columns.split(line.cells)


def _path(line: Line) -> str:
    return line.columns.image_path(line.cells)
