"""The columns of a table that describe its images with a few repeated values, such as colour and type."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from vtssl.data.records import Records, class_key

MOST_COLUMNS, MOST_VALUES = 8, 50
_ROWS_LOOKED_AT = 2000
# A value is repeated once so many groups have it. That of an id or a title is repeated only within its group.
_FEWEST_GROUPS = 3
_MOST_WORDS, _MOST_LETTERS = 4, 40

_NOT_DESCRIBING = re.compile(
    r"\b(id|sku|uuid|handle|barcode|group|url|link|src|path|file|filename|price|cost|date|time|caption|split)s?\b"
    r"|\b(option|attribute) ?\d* name"
)
# Nobody searches for pictures by these, but recall may well differ between their values.
_NOT_VISIBLE = re.compile(
    r"\b(author|creator|photographer|annotator|source|licen[cs]e|status|size|currency|unit|policy|tracker|service)s?\b"
)
# As English orders them: "girls red cotton dresses". Other columns go just before the last, which are the nouns.
_ORDER = ("brand|vendor", "gender|sex|age|audience", "colou?r", "pattern", "material|fabric")
_NOUN = re.compile(r"\b(type|(sub|super)?category|class|label|kind|product|item|object|species)s?\b")
_ANSWERS = {"true", "false", "yes", "no", "none", "null", "nan", "unknown", "other"}
_NO_VALUE = {"", "-", "na", "n/a", "nan", "null"}


class Column(NamedTuple):
    name: str
    values: list[str]
    """The commonest, in that order."""
    has: np.ndarray
    """Booleans (values, images)."""
    known: np.ndarray
    """A mask of the images whose cell is not empty."""
    distinct: int

    @property
    def is_noun(self) -> bool:
        return self.place == len(_ORDER) + 1

    @property
    def place(self) -> int:
        return _place(self.name)

    def searchable(self) -> list[int]:
        """The values that are words which someone might type."""
        if _NOT_VISIBLE.search(_words(self.name)):
            return []
        keys = enumerate(map(class_key, self.values))
        return [index for index, key in keys if re.search(r"[^\W\d_]{2}|[^\0-\u2e7f]", key) and key not in _ANSWERS]


def describing_columns(records: Records, rows: Sequence[int], groups: np.ndarray) -> list[Column]:
    """The columns of these `rows`, with the labels as one. `groups` has the group of each of `rows`."""
    sample = np.random.default_rng(0).permutation(len(rows))[:_ROWS_LOOKED_AT].tolist()
    seen = [records.fields(rows[place]) for place in sample]
    captions = [records[rows[place]].captions for place in sample]
    names = [
        name
        for name in dict.fromkeys(name for fields in seen for name in fields)
        if not _NOT_DESCRIBING.search(_words(name))
        and _describes(cells := [_values(fields.get(name)) for fields in seen], groups[sample])
        and not all(set(cell) <= set(own) for cell, own in zip(cells, captions, strict=True))
    ]
    # Those with a known name first. Of two equal columns, "type" says more than "label".
    names.sort(key=lambda name: (_place(name) == len(_ORDER), "label" in name.lower()))
    cells_of: dict[str, list[list[str]]] = {name: [] for name in names[: 2 * MOST_COLUMNS]}
    for fields in map(records.fields, rows if names else ()):
        for name, own in cells_of.items():
            own.append(_values(fields.get(name)))
    found = [_column(name, own) for name, own in cells_of.items()]
    labels = [list(records[row].labels) for row in rows]
    if _repeats(labels, groups):
        column = _column("label (class)" if "label" in cells_of else "label", labels)
        found.insert(MOST_COLUMNS - 1, column._replace(known=column.known | records.multi_label))
    different: dict[bytes, Column] = {}
    for column in found:
        different.setdefault(np.packbits(column.has).tobytes(), column)
    return list(different.values())[:MOST_COLUMNS]


def _words(name: str) -> str:
    """baseColour and base_colour as "base colour"."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _place(name: str) -> int:
    known = (place for place, words in enumerate(_ORDER) if re.search(rf"\b({words})s?\b", _words(name)))
    return next(known, len(_ORDER) + bool(_NOUN.search(_words(name))))


def _values(cell: str | list[str] | None) -> list[str]:
    values = [cell] if isinstance(cell, str) else cell or []
    return [value.strip() for value in values if value.strip().lower() not in _NO_VALUE]


def _describes(cells: list[list[str]], groups: np.ndarray) -> bool:
    """Whether a quarter of the cells are filled, nearly all with a few words, and the values repeat."""

    def is_short(value: str) -> bool:
        is_amount = re.fullmatch(r"([A-Z]{3} |Rs\.? ?)?[\W\dTZ]*\d[\W\dTZ]*( ?[A-Z]{3})?", value)
        is_address = re.search(r"://|^www\.|\w\.\w{3,4}$", value)
        return len(value) <= _MOST_LETTERS and len(value.split()) <= _MOST_WORDS and not (is_amount or is_address)

    counts = Counter(value for cell in cells for value in cell)
    is_words = sum(count for value, count in counts.items() if is_short(value)) >= 0.9 * counts.total()
    return 4 * sum(map(bool, cells)) >= len(cells) and is_words and _repeats(cells, groups)


def _repeats(cells: list[list[str]], groups: Iterable[int]) -> bool:
    """Whether there are several values, and half of all uses are of repeated ones."""
    uses = {(class_key(value), group) for cell, group in zip(cells, groups, strict=True) for value in cell}
    counts = Counter(key for key, _ in uses)
    return len(counts) > 1 and 2 * sum(count for count in counts.values() if count >= _FEWEST_GROUPS) >= len(uses)


def _column(name: str, cells: list[list[str]]) -> Column:
    rows_of: dict[str, tuple[str, list[int]]] = {}
    for row, cell in enumerate(cells):
        for value in cell:
            rows_of.setdefault(class_key(value), (value, []))[1].append(row)
    commonest = sorted(rows_of.values(), key=lambda found: (-len(found[1]), found[1][0]))[:MOST_VALUES]
    has = np.zeros((len(commonest), len(cells)), dtype=bool)
    for mask, (_, rows) in zip(has, commonest, strict=True):
        mask[rows] = True
    return Column(name, [value for value, _ in commonest], has, np.array(list(map(bool, cells))), len(rows_of))
