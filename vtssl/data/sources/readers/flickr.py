"""Flickr8k's and Flickr30k's token files: `name.jpg#0`, a tab, and the caption."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from vtssl.data.records import Record, Row
from vtssl.data.sources.listing import Listing, Request, SplitReaders
from vtssl.data.sources.readers.image_paths import ImageFolder
from vtssl.data.sources.readers.text import check_lines, read_lines
from vtssl.errors import InputError

# Copies of the file have a space in place of some tabs, and translations have `name.jpg#zhc#0`.
_LINE = re.compile(r"([^\t]+?\.[\w.]{1,12})(#[A-Za-z][\w-]{0,9})?#\d+(?:\s|$)(.*)")


def fits(path: Path, data: Request) -> bool:
    top = itertools.islice(read_lines(path, data.encoding), 50)
    return bool(_LINE.match(next((line for line in top if line.strip()), "").strip()))


def read(path: Path, data: Request) -> SplitReaders:
    check_lines(path)
    return {"train": lambda: Listing(str(path), _rows(path, data))}


def _rows(path: Path, data: Request) -> Iterator[Row]:
    folder = ImageFolder(path, data)
    for number, line in enumerate(read_lines(path, data.encoding), start=1):
        if match := _LINE.match(line.strip()):
            yield Row(f"line {number}", Record(folder.image(match[1], f"line {number}"), [match[3]]))
        elif line.strip():
            raise InputError(f"{path}, line {number} should be like `name.jpg#0`, a tab, and the caption.")
