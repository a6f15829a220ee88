"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from vtssl.config_sections import Data
from vtssl.data.images import is_image_name
from vtssl.data.listing import Listing, Parts, Row
from vtssl.data.readers.columns import USUAL_NAMES, Columns, matching, preview
from vtssl.data.readers.text import MAX_ROW, read_lines
from vtssl.errors import InputError

DELIMITERS = ",\t;|"
HEADER_WITHIN = 50


def read(path: Path, data: Data) -> Parts:
    return {"train": lambda: Listing(str(path), _rows(path, data))}


def _rows(path: Path, data: Data) -> Iterator[Row]:
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    lines = read_lines(path, data.encoding)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    above, delimiter, header = _find_header(top, path, data)
    columns = Columns(header, path, data)
    table = _Table(itertools.chain(top[above + 1 :], lines), delimiter)
    width = max(position for position, name in enumerate(header) if name.strip()) + 1
    # Numbered as a spreadsheet does, where a cell with line breaks is still one row.
    for number in itertools.count(above + 2):
        try:
            cells = table.next_cells()
        except csv.Error as error:
            raise InputError(f"{path}, row {number}: {error}. Quote the whole cell, and double its quotes.") from None
        if cells is None:
            return
        # Files that were joined repeat their header.
        if cells == header or not "".join(cells).strip():
            continue
        if "".join(cells[width:]).strip():
            raise InputError(
                f"{path}, row {number} has {len(cells)} cells, and the header names {width}. "
                f"Put quotes around a cell that holds a {delimiter!r}, or name the further column."
            )
        yield columns.row(cells, f"row {number}")


def _find_header(top: list[str], path: Path, data: Data) -> tuple[int, str, list[str]]:
    """Of the lines above the data that name an image column, the last that names another known one too."""
    found: list[tuple[bool, int, int, str, list[str]]] = []
    for above, line in enumerate(top):
        if found and any(is_image_name(cell.strip('" \n')) for cell in re.split(f"[{DELIMITERS}]", line)):
            break
        for delimiter in DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            image, *others = (matching(names, role, data) for role in USUAL_NAMES)
            if image:
                found.append((any(others), above, len(names), delimiter, names))
    if found:
        _, above, _, delimiter, names = max(found)
        return above, delimiter, names
    first = next((line.strip() for line in top if line.strip()), "")
    raise InputError(
        f"{path} has no header with {f'the column {data.image_column}' if data.image_column else 'an image column'} "
        f"in its first {HEADER_WITHIN} rows; it begins with {preview(re.split(f'[{DELIMITERS}]', first))}. "
        "Add one, such as image,caption, or name its columns with data.image_column and data.caption_column."
    )


class _Table:
    """Parses a row at a time, so that a stray quote cannot swallow the rows after it."""

    def __init__(self, lines: Iterator[str], delimiter: str) -> None:
        self._lines = lines
        self._put_back: deque[str] = deque()
        self._delimiter = delimiter

    def next_cells(self) -> list[str] | None:
        line = self._next_line()
        if not line:
            return None
        if '"' not in line:
            return self._as_typed(line)
        taken = [line]
        try:
            cells = self._unquoted(taken)
            if self._is_a_row(line) and any(map(self._is_a_row, taken[1:])):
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

    def _is_a_row(self, line: str) -> bool:
        cells = self._as_typed(line)
        return len(cells) > 1 and any(is_image_name(cell.strip('" ')) for cell in cells)
