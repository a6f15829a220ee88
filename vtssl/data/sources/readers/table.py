"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from vtssl.data.sources.listing import Request, SplitReaders
from vtssl.data.sources.readers.column_names import USUAL_NAMES, matching, preview
from vtssl.data.sources.readers.columns import Columns, Line, needed_role
from vtssl.data.sources.readers.image_paths import names_an_image
from vtssl.data.sources.readers.manifest import Manifest, has_split
from vtssl.data.sources.readers.text import MAX_ROW, check_lines, read_lines
from vtssl.errors import InputError

DELIMITERS = ",\t;|"
HEADER_WITHIN = 50

_ADVICE = {
    "image": ("an image column", "image,caption, or name its columns with data.image_column and data.caption_column"),
    "caption": ("a text column", "text,label, or name its columns with data.caption_column and data.label_column"),
}


def read(path: Path, data: Request) -> SplitReaders:
    check_lines(path)
    lines = partial(_lines, path, data)
    return Manifest(path, lines, lambda: any(map(has_split, itertools.islice(lines(), 1)))).splits(data)


def fits(path: Path, data: Request) -> bool:
    """Whether a text file opens with a header, and so is a table."""
    first = next(filter(None, map(str.strip, read_lines(path, data.encoding))), "")
    names = [name.strip('" ') for name in re.split(f"[{DELIMITERS}]", first)]
    image, caption, label = (matching(names, role, data) for role in USUAL_NAMES)
    return bool((caption and (image or label)) or data.caption_column or data.label_column)


def _lines(path: Path, data: Request) -> Iterator[Line]:
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    lines = read_lines(path, data.encoding)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    readings = ([next(csv.reader([own], delimiter=d, skipinitialspace=True), []) for d in DELIMITERS] for own in top)
    if not (found := find_header(readings, data)):
        raise no_header(path, re.split(f"[{DELIMITERS}]", next(filter(None, map(str.strip, top)), "")), data)
    above, reading, header = found
    columns = Columns(header, path, data).checked()
    below = itertools.chain(top[above + 1 :], lines)
    table = Table(below, DELIMITERS[reading], None if columns.images else len(header))
    for number, cells in table.rows(path, header, above + 2):
        yield Line(columns, cells, f"row {number}")


def find_header(top: Iterable[Sequence[list[str]]], data: Request) -> tuple[int, int, list[str]] | None:
    """Finds the header: the last row above the data that names the needed column and another known one.

    With no images to show where the data starts, it is the first. `top` has the ways to divide each row into cells.
    Returns the number of rows above the header, the way that fits it, and its names.
    """
    needed = needed_role(data)
    found: list[tuple[bool, int, int, int, list[str]]] = []
    for above, readings in enumerate(top):
        if found and any(names_an_image(cell.strip('" \n')) for cells in readings for cell in cells):
            break
        for reading, names in enumerate(readings):
            roles = {role for role in USUAL_NAMES if matching(names, role, data)}
            if needed in roles:
                found.append((len(roles) > 1, above if needed == "image" else -above, len(names), reading, names))
    if not found:
        return None
    _, above, _, reading, names = max(found)
    return abs(above), reading, names


def no_header(path: Path, first: Sequence[str], data: Request) -> InputError:
    given = getattr(data, f"{needed_role(data)}_column")
    usual, remedy = _ADVICE[needed_role(data)]
    return InputError(
        f"{path} has no header with {f'the column {given}' if given else usual} "
        f"in its first {HEADER_WITHIN} rows; it begins with {preview(first)}. Add one, such as {remedy}."
    )


class Table:
    """Parses a row at a time, so that a stray quote cannot swallow the rows after it."""

    def __init__(self, lines: Iterator[str], delimiter: str, width: int | None) -> None:
        """`width` is the number of columns of a table that has no images by which to know a row."""
        self._width = width
        self._lines = lines
        self._put_back: deque[str] = deque()
        self._delimiter = delimiter

    def rows(self, path: Path, header: list[str], first: int) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows, numbered from `first` as in a spreadsheet, where line breaks in a cell add no row."""
        width = max(position for position, name in enumerate(header) if name.strip()) + 1
        for number in itertools.count(first):
            try:
                cells = self._next_cells()
            except csv.Error as error:
                raise InputError(
                    f"{path}, row {number}: {error}. Quote the whole cell, and double its quotes."
                ) from None
            if cells is None:
                return
            # Files that were joined repeat their header.
            if cells == header or not "".join(cells).strip():
                continue
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{path}, row {number} has {len(cells)} cells, and the header names {width}. "
                    f"Put quotes around a cell that holds a {self._delimiter!r}, or name the further column."
                )
            yield number, cells

    def _next_cells(self) -> list[str] | None:
        line = self._next_line()
        if not line:
            return None
        if '"' not in line:
            return self._as_typed(line)
        taken = [line]
        try:
            cells = self._unquoted(taken)
            if self._is_a_row(line) and any(map(self._is_a_row, taken[1:])) and self._holds_a_row(cells):
                raise csv.Error("a quote opens here and takes in the rows below")
            return cells
        except csv.Error:
            # Most TSV has no quoting, so there a quote is just a character.
            if self._delimiter != "\t":
                raise
            self._put_back.extendleft(reversed(taken[1:]))
            return self._as_typed(line)

    def _unquoted(self, taken: list[str]) -> list[str]:
        """Parses the row that begins with `taken`, and adds the further lines that it needs."""

        def lines() -> Iterator[str]:
            yield taken[0]
            size = len(taken[0])
            while size <= MAX_ROW and (line := self._next_line()):
                size += len(line)
                taken.append(line)
                yield line
            raise csv.Error(f"a quote opens here and is not closed within {MAX_ROW:,} characters")

        def parse(source: Iterator[str]) -> list[str]:
            return next(csv.reader(source, delimiter=self._delimiter, skipinitialspace=True, strict=True))

        try:
            return parse(lines())
        except csv.Error as error:
            if "expected after" not in str(error):
                raise
            # People leave spaces after a closing quote.
            tidied = re.sub(f'" +(?=[{self._delimiter}]|$)', '"', "".join(taken))
            try:
                return parse(iter([tidied]))
            except csv.Error:
                raise csv.Error("a cell goes on after its closing quote") from None

    def _next_line(self) -> str:
        return self._put_back.popleft() if self._put_back else next(self._lines, "")

    def _as_typed(self, line: str) -> list[str]:
        return line.rstrip("\n").split(self._delimiter)

    def _holds_a_row(self, cells: list[str]) -> bool:
        """Whether a cell of several lines has an image's name in it, and is not a list with one on each line."""
        texts = [cell for cell in cells if "\n" in cell]
        lists = ([line.strip(f"{DELIMITERS} ") for line in text.split("\n")] for text in texts)
        if any(any(own) and all(map(names_an_image, filter(None, own))) for own in lists):
            return False
        parts = (part for text in texts for part in re.split(f"[\n{self._delimiter}]", text))
        return bool(self._width) or any(names_an_image(part.strip('" ')) for part in parts)

    def _is_a_row(self, line: str) -> bool:
        cells = self._as_typed(line)
        if self._width and self._delimiter == "\t":
            return len(cells) == self._width > 1
        return len(cells) > 1 and any(names_an_image(cell.strip('" ')) for cell in cells)
