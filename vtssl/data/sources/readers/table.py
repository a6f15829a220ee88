"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from vtssl.data.images.decoding import is_image_name
from vtssl.data.sources.listing import Request, SplitReaders
from vtssl.data.sources.readers.columns import USUAL_NAMES, Columns, matching, needed_role, preview
from vtssl.data.sources.readers.manifest import Line, Manifest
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
    return Manifest(path, lines, lambda: any(line.columns.has_split for line in itertools.islice(lines(), 1))).splits(
        data
    )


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
    above, delimiter, header = _find_header(top, path, data)
    columns = Columns(header, path, data)
    table = Table(itertools.chain(top[above + 1 :], lines), delimiter, len(header) if columns.image is None else None)
    for number, cells in table.rows(path, header, above + 2):
        yield Line(columns, cells, f"row {number}")


def _find_header(top: list[str], path: Path, data: Request) -> tuple[int, str, list[str]]:
    """Finds the header: the last line above the data that names the needed column and another known one.

    With no images to show where the data starts, it is the first.
    """
    needed = needed_role(data)
    found: list[tuple[bool, int, int, str, list[str]]] = []
    for above, line in enumerate(top):
        if found and any(is_image_name(cell.strip('" \n')) for cell in re.split(f"[{DELIMITERS}]", line)):
            break
        for delimiter in DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            roles = {role for role in USUAL_NAMES if matching(names, role, data)}
            if needed in roles:
                found.append((len(roles) > 1, above if needed == "image" else -above, len(names), delimiter, names))
    if found:
        _, above, _, delimiter, names = max(found)
        return abs(above), delimiter, names
    first = next((line.strip() for line in top if line.strip()), "")
    given = getattr(data, f"{needed}_column")
    usual, remedy = _ADVICE[needed]
    raise InputError(
        f"{path} has no header with {f'the column {given}' if given else usual} "
        f"in its first {HEADER_WITHIN} rows; it begins with {preview(re.split(f'[{DELIMITERS}]', first))}. "
        f"Add one, such as {remedy}."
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
            if self._is_a_row(line) and any(map(self._is_a_row, taken[1:])) and not self._lists_images(cells):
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

    @staticmethod
    def _lists_images(cells: list[str]) -> bool:
        """Whether the line breaks of a row are those of a cell that has an image on each line."""
        lists = ([line.strip(f"{DELIMITERS} ") for line in cell.split("\n")] for cell in cells if "\n" in cell)
        return any(any(own) and all(map(is_image_name, filter(None, own))) for own in lists)

    def _is_a_row(self, line: str) -> bool:
        cells = self._as_typed(line)
        if self._width and self._delimiter == "\t":
            return len(cells) == self._width > 1
        return len(cells) > 1 and any(is_image_name(cell.strip('" ')) for cell in cells)
