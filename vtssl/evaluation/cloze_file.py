"""Sentences with a blank each: a table with the columns sentence and answer, and perhaps group."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from vtssl.data.sources.readers.columns import plain
from vtssl.data.sources.readers.table import DELIMITERS, Table
from vtssl.data.sources.readers.text import read_lines
from vtssl.errors import InputError

_BLANK = re.compile(r"\[MASK\]|<mask>|_{2,}", re.IGNORECASE)
_COLUMNS = ("sentence", "answer", "group")


class Blank(NamedTuple):
    place: str
    before: str
    after: str
    answers: list[str]
    group: str


def read_blanks(path: Path, encoding: str) -> list[Blank]:
    lines = read_lines(path, encoding)
    for above, line in enumerate(lines, start=1):  # noqa: B007
        headers = ((mark, _names(line, mark)) for mark in DELIMITERS)
        if found := next(((mark, names) for mark, names in headers if {"sentence", "answer"} <= set(names)), None):
            break
    else:
        raise InputError(
            f"{path} has no header with the columns sentence and answer. Add one, such as sentence,answer,group."
        )
    delimiter, names = found
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}. Keep one.")
    blanks = []
    for number, cells in Table(lines, delimiter, len(names)).rows(path, names, above + 1):
        if [plain(cell).removesuffix("s") for cell in cells] != names:
            blanks.append(_blank(dict(zip(names, cells, strict=False)), f"{path}, row {number}"))
    if not blanks:
        raise InputError(f"{path} has no sentence below its header.")
    return blanks


def _names(line: str, delimiter: str) -> list[str]:
    return [
        plain(name).removesuffix("s")
        for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _blank(cells: dict[str, str], place: str) -> Blank:
    sentence, answer, group = (" ".join(cells.get(name, "").split()) for name in _COLUMNS)
    parts, answers = _BLANK.split(sentence), list(filter(None, map(str.strip, answer.split("|"))))
    if len(parts) != 2:
        raise InputError(f"{place}: the sentence has {len(parts) - 1} blanks. Mark one, as ___ or [MASK].")
    if not answers:
        raise InputError(f"{place} has no answer.")
    return Blank(place, parts[0], parts[1], answers, group.casefold())
