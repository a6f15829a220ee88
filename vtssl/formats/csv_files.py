"""CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vtssl.formats.files import atomic

# Without this byte-order mark, Excel would misread any letter beyond ASCII.
BOM = "\ufeff"


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Writes the file whole or not at all. It starts with `BOM`. A missing value is an empty cell.

    Text that starts like a formula gets a leading apostrophe, so pass numbers as numbers. Texts in a list are joined.
    """
    # A file's name may hold bytes that are not UTF-8.
    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        file.write(BOM)
        writer = csv.writer(file)
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)


def _inert(cell: object) -> object:
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        cell = "; ".join(cell)
    if isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))):
        return f"'{cell}"
    return cell
