"""`--where`: which rows of a manifest a search may find."""

import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache

from vtssl.console import log
from vtssl.data.records import Fields
from vtssl.errors import InputError, did_you_mean, unknown

Where = Mapping[str, object]
_MOST_TO_SUGGEST = 1000


def parse_where(conditions: Iterable[str]) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for condition in conditions:
        column, sign, value = condition.partition("=")
        if not (sign and column.strip()) or column.endswith(("<", ">", "!")) or value.startswith("="):
            raise InputError(f"--where is {condition!r}, but takes a column and the value it equals, as in colour=Red.")
        where.setdefault(column, []).append(value)
    return where


class Filter:
    """A row passes if each column has one of its values, whatever the case. An empty value asks for an empty cell."""

    def __init__(self, where: Where) -> None:
        if not isinstance(where, Mapping):
            raise InputError(f'where is {where!r}. Pass columns with their values, as in {{"colour": "Red"}}.')
        self._wanted: dict[str, set[str]] = {}
        for column, given in where.items():
            values = given if isinstance(given, list | tuple | set | frozenset) else [given]
            self._wanted.setdefault(_plain(str(column)), set()).update(_value(str(own)) for own in values)
        self._columns, self._values = dict[str, str](), {column: set[str]() for column in self._wanted}

    def passes(self, fields: Fields) -> bool:
        cells = {column: list[str]() for column in self._wanted}
        for name, cell in fields.items():
            self._columns.setdefault(column := _plain(name), name)
            if column in cells:
                cells[column] += map(_value, [cell] if isinstance(cell, str) else cell)
                if len(self._values[column]) < _MOST_TO_SUGGEST:
                    self._values[column].update(cells[column])
        return all(not self._wanted[column].isdisjoint(own or [""]) for column, own in cells.items())

    def check(self, source: str, has_found: bool) -> None:
        """Once every row has been looked at."""
        if not self._columns:
            raise InputError(f"{source} has no columns to filter by. Search a manifest, such as a CSV file.")
        if lacking := self._wanted.keys() - self._columns.keys():
            raise unknown(f"{source} has no values in a column", min(lacking), self._columns.values())
        if not has_found:
            hints = (
                did_you_mean(value, self._values[column])
                for column, values in self._wanted.items()
                for value in sorted(values - self._values[column])
            )
            log.warning(f"No row of {source} passes the filter.{next(filter(None, hints), '')}")


@lru_cache(2**16)
def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def _value(text: str) -> str:
    """pandas writes 42.0 in a column that has gaps."""
    whole = (plain := _plain(text)).removesuffix(".0")
    return whole if whole.isdecimal() else plain
