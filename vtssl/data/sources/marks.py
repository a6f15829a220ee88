"""The pairs that a user has marked in an audit's table, which data.leave_out names."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vtssl.data.records import Record, Row, Warn
from vtssl.data.sources.formats import SUFFIXES
from vtssl.data.sources.listing import Listing
from vtssl.data.sources.readers import workbook
from vtssl.data.sources.readers.table import DELIMITERS
from vtssl.data.sources.readers.text import MAX_ROW
from vtssl.errors import InputError, first_line
from vtssl.seeds import stable_hash

MARK, KEY = "leave_out", "key"
_KEEP = {"", "no", "n", "0", "false", "keep"}
_LEAVE = {"x", "yes", "y", "1", "true"}


def key_of(record: Record, caption: str) -> str:
    """Knows a pair again whatever a spreadsheet makes of its cells. The letter keeps it from being read as a number."""
    return f"k{stable_hash(record.image.name, caption.strip()):x}"


def keys_of(records: Iterable[Record]) -> list[str]:
    return [key_of(record, caption) for record in records for caption in record.captions]


def marked_keys(path: Path) -> set[str]:
    keys, header = set(), list[str]()
    for number, cells in enumerate(_rows(path), start=1):
        if {MARK, KEY} <= set(names := [cell.strip().lower() for cell in cells]):
            header = names
        elif (mark := (row := dict(zip(header, names, strict=False))).get(MARK, "")) in _LEAVE and row.get(KEY):
            keys.add(row[KEY])
        elif mark not in _KEEP:
            raise InputError(f"{path}, row {number}: {MARK} is {mark[:40]!r}. Write x in a row that has its {KEY}.")
    if not header:
        raise InputError(f"data.leave_out is {path}, which lacks the columns {MARK} and {KEY} of an audit's pairs.csv.")
    return keys


def _rows(path: Path) -> Iterator[Sequence[str]]:
    if SUFFIXES.get(path.suffix.lower()) == "workbook":
        yield from (row for sheet in workbook.sheets_of(path).values() for row in sheet)
        return
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    try:
        # Keys and marks are ASCII, so the encoding of the rest does not matter.
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            delimiter = max(DELIMITERS, key=next((line for line in file if MARK in line.lower()), "").count)
            file.seek(0)
            yield from csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    except (OSError, csv.Error) as error:
        raise InputError(f"data.leave_out is {path}, which cannot be read ({first_line(error)}).") from None


def without_marked(listing: Listing, keys: set[str], warn: Warn | None) -> Listing:
    """An image that loses all of its captions goes too. `warn` is told if no pair here is marked."""

    def kept(rows: Iterable[Row]) -> Iterator[Row]:
        found = 0
        for row in rows:
            listed = list(filter(str.strip, row.record.captions))
            left = [caption for caption in listed or [""] if key_of(row.record, caption) not in keys]
            found += max(1, len(listed)) - len(left)
            if left:
                yield row._replace(record=row.record._replace(captions=left if listed else []))
        if warn and not found:
            warn(
                f"None of the {len(keys):,} pairs that are marked in data.leave_out is in {listing.source}. A mark is "
                "for an image with one caption, so audit with the data settings that you train with."
            )

    return listing._replace(rows=kept(listing.rows)) if keys else listing
