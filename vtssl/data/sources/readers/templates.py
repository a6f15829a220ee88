"""Captions made of a row's cells, by data.caption_template."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache

from vtssl.errors import InputError
from vtssl.settings.sections import Source

_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
# A template is tidied with marks in place of its cells, so nothing in a cell is ever taken for the template's.
_FULL, _EMPTY = "\ue000", "\ue001"
_BETWEEN_CLAUSES = re.compile(r"([,;]\s*|\.\s+|\s+[-\u2013\u2014|]\s+)")
_LINK = r"(?:an?|the|and|or|in|of|for|by|with|from|on|at|to|made|showing|featuring|size|colou?r)\b"
# The words that lead up to an empty cell, if nothing follows for them to lead to. Or else just the marks around it.
_LEADING_TO_NOTHING = re.compile(
    rf"(?:\s*\b(?:{_LINK}|\w+:))+\s*{_EMPTY}(?=[.!?\s]*$|\s+{_LINK})"
    rf"|(?<={_FULL})[^\w{_FULL}{_EMPTY})\]]*{_EMPTY}|\s+{_EMPTY}|{_EMPTY}[^\w{_FULL}{_EMPTY}(\[.]*",
    re.IGNORECASE,
)
_IN_BRACKETS = re.compile(r"(?<=[(\[])[^()\[\]]*(?=[)\]])")
_ENCLOSED = "|".join(
    rf"\s*{start}[^{start}{end}{_FULL}]*{_EMPTY}[^{start}{end}{_FULL}]*{end}"
    for start, end in ((r"\(", r"\)"), (r"\[", r"\]"), ('"', '"'))
)


class Template:
    def __init__(self, text: str) -> None:
        self.columns: list[str] = []

        def mark(place: re.Match[str]) -> str:
            if len(place[0]) == 1:
                raise InputError(f"data.caption_template has a lone {place[0]} in {text!r}. Close it, or double it.")
            if place[1] is None:
                return place[0][0]
            self.columns.append(place[1].strip())
            return _FULL

        self._marked = _PLACE.sub(mark, re.sub(f"[{_FULL}{_EMPTY}]", "", text))
        if not self.columns:
            raise InputError(f"data.caption_template is {text!r}, which names no column. Write one as {{colour}}.")

    def fill(self, cells: Sequence[str]) -> str:
        """`cells` are those of `columns`. If all are empty, so is the caption."""
        if not any(cells):
            return ""
        words = _around_cells(self._marked, tuple(map(bool, cells)))
        return "".join(before + cell for before, cell in zip(words, [*filter(None, cells), ""], strict=True))


def templates_of(data: Source) -> list[Template]:
    given = data.caption_template or []
    return list(map(_parsed, [given] if isinstance(given, str) else given))


_parsed = cache(Template)


@lru_cache(4096)
def _around_cells(marked: str, present: tuple[bool, ...]) -> list[str]:
    """The text around the cells that are present. An empty one takes the words and punctuation that belong to it."""
    marks = iter(present)
    text = re.sub(_FULL, lambda _: _FULL if next(marks) else _EMPTY, marked)
    # "in {colour} {material}" keeps its "in" as long as either is there.
    text = re.sub(rf"({_EMPTY}\s*)+(?={_FULL})|(?<={_FULL})(\s*{_EMPTY})+", "", text)
    text = _IN_BRACKETS.sub(lambda inner: _without_empty_clauses(inner[0]), re.sub(_ENCLOSED, "", text))
    return _without_empty_clauses(text).strip().split(_FULL)


def _without_empty_clauses(text: str) -> str:
    parts = ["", *_BETWEEN_CLAUSES.split(text)]
    kept = [pair for pair in zip(parts[::2], parts[1::2], strict=True) if _FULL in pair[1] or _EMPTY not in pair[1]]
    return "".join(before * bool(n) + re.sub(_LEADING_TO_NOTHING, "", own) for n, (before, own) in enumerate(kept))
