"""Excel and OpenDocument workbooks. A formula counts as the value that was saved with it."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import python_calamine

from vtssl.data.sources.listing import Request, SplitReaders
from vtssl.data.sources.parts import Opener, joined
from vtssl.data.sources.readers.cells import field_of
from vtssl.data.sources.readers.column_names import preview
from vtssl.data.sources.readers.columns import Columns, Line
from vtssl.data.sources.readers.manifest import Manifest
from vtssl.data.sources.readers.table import HEADER_WITHIN, find_header, no_header
from vtssl.data.sources.split_names import split_of
from vtssl.errors import InputError, first_line

# A sheet is held whole, with every empty cell between its first and its last.
MAX_CELLS, MAX_UNPACKED = 50_000_000, 2_000_000_000
_LAST_CELL = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')

Sheet = list[list[str]]


def read(path: Path, data: Request) -> SplitReaders:
    """Reads the sheet that has a header of images. Several are splits, by their names."""
    sheets = sheets_of(path)
    tops = {name: ([row] for row in rows[:HEADER_WITHIN]) for name, rows in sheets.items()}
    headers = {name: found[0] for name, top in tops.items() if (found := find_header(top, data))}
    if not headers:
        raise no_header(path, next((row for rows in sheets.values() for row in rows if any(row)), []), data)

    def splits(name: str, label: Path, request: Request) -> SplitReaders:
        rows, above = sheets[name], headers[name]
        columns = Columns(rows[above], path, request).checked()
        return Manifest(label, partial(_lines, columns, rows, above), lambda: columns.split is not None).splits(request)

    if len(headers) == 1:
        return splits(next(iter(headers)), path, data)
    parts: dict[str, tuple[object, Opener]] = {
        split: (label := Path(f"{path} ({name})"), partial(splits, name, label))
        for name in headers
        if (split := split_of(name))
    }
    if len(parts) < len(headers):
        raise InputError(
            f"{path} has a table in each of the sheets {preview(headers)}. Hide the sheets that you do not mean, "
            "or name them train, val and test."
        )
    return joined(parts, data)


def _lines(columns: Columns, rows: Sheet, above: int) -> Iterator[Line]:
    for number, cells in itertools.islice(enumerate(rows, start=1), above + 1, None):
        if cells != columns.names and "".join(cells).strip():
            yield Line(columns, cells, f"row {number}")


def sheets_of(path: Path) -> dict[str, Sheet]:
    try:
        _check_size(path)
        with python_calamine.CalamineWorkbook.from_filelike(path.open("rb")) as book:
            shown = (s.name for s in book.sheets_metadata if s.visible == python_calamine.SheetVisibleEnum.Visible)
            return {name: _cells(book.get_sheet_by_name(name)) for name in shown}
    except (python_calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path} cannot be read as a workbook ({first_line(error)}). Save it as CSV.") from None


def _cells(sheet: Any) -> Sheet:
    rows = [[str(field_of(cell)) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    # A title that is merged down the rows of its images belongs to each. One that is merged across is a heading.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _check_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        ends = filter(None, (_LAST_CELL.search(archive.open(part).read(4096)) for part in parts))
        cells = sum(int(end[2]) * sum((c - 64) * 26**n for n, c in enumerate(end[1][::-1])) for end in ends)
    if cells > MAX_CELLS or sum(part.file_size for part in parts) > MAX_UNPACKED:
        raise InputError(
            f"{path} spans more than {MAX_CELLS:,} cells, or unpacks to more than {MAX_UNPACKED:,} bytes. "
            "Delete any stray cell far from the table, or save it as CSV."
        )
