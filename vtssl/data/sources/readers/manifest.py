"""What all manifests share, whatever their format: a column or the images' folders may divide them into splits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vtssl.data.sources.listing import Listing, Request, Row, SplitReaders
from vtssl.data.sources.readers.columns import Columns
from vtssl.data.sources.scratch import ImageStore
from vtssl.data.sources.split_names import folder_split, split_in, split_of, splits_of_column, splits_of_folders
from vtssl.errors import InputError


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
        if data.finds_splits:
            for found, split in self._divisions(data):
                if found:
                    return {name: partial(self._listing, f" ({name})", split, name) for name in found}
        return {"train": self.whole}

    def whole(self) -> Listing:
        return self._listing("", lambda _: None, None)

    def _divisions(self, data: Request) -> Iterator[tuple[list[str], Callable[[Line], str | None]]]:
        """For each way to divide the rows, the splits that it gives, and the function that gives a row's."""
        if data.split_column != Request.split_column and not any(line.columns.has_split for line in self.lines()):
            raise InputError(f"{self.path} has no column {data.split_column}. Check data.split_column.")
        if data.split_column != Request.split_column or self.may_have_split_column():
            cells = ((line.place, _split_cell(line)) for line in self.lines())
            yield splits_of_column(cells, str(self.path), data), lambda line: split_of(_split_cell(line))
        if self._may_have_split_folders(data):
            yield splits_of_folders(map(_path, self.lines()), str(self.path)), lambda line: folder_split(_path(line))

    def _may_have_split_folders(self, data: Request) -> bool:
        """A file such as train.csv is a split itself, whichever folders its images come from."""
        if split_in(self.path.stem) or not self.path.is_file():
            return False
        folder = Path(data.images or self.path.parent)
        splits = (split_of(path.name) for pattern in ("*/", "images/*/", "data/*/") for path in folder.glob(pattern))
        return self.path.stem.lower() == "metadata" or "train" in splits

    def _listing(self, suffix: str, split: Callable[[Line], str | None], wanted: str | None) -> Listing:
        def rows() -> Iterator[Row]:
            store = ImageStore(self.path.name or "images") if self.holds_images else None
            yield from (
                line.columns.row(line.cells, line.place, store) for line in self.lines() if split(line) == wanted
            )

        return Listing(f"{self.path}{suffix}", rows(), self.classes)


def _split_cell(line: Line) -> str:
    return line.columns.split(line.cells)


def _path(line: Line) -> str:
    return line.columns.image_path(line.cells)
