"""A column of labels. It takes all of it to tell whether `Home, Garden` is two labels, or `[new]` a list of one."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from vtssl.data.sources.listing import Request
from vtssl.data.sources.readers.cells import bracketed, is_printed_list, label_names
from vtssl.data.sources.readers.separators import MARKS, Verdict, decide, divided
from vtssl.errors import InputError


class LabelCell(NamedTuple):
    place: str
    image: Any
    labels: Any
    has_caption: bool


class _Survey(NamedTuple):
    counts: Counter[str]
    """The images that have each cell of plain text, or each label of a list."""
    places: dict[str, str]
    has_captions: bool


class LabelColumn:
    """`cells` is called only if some cell needs the others to be understood, and then once."""

    def __init__(self, source: object, cells: Callable[[], Iterable[LabelCell]], data: Request) -> None:
        self._source, self._cells, self._data = source, cells, data
        self._is_auto = data.label_separator == Request.label_separator
        self._known: dict[tuple[str, bool], list[str]] = {}
        if data.is_for_training:
            data.training_labels[:] = [self]

    def names(self, cell: Any, are_asked_for: bool) -> list[str]:
        """A cell that is in doubt is refused if the labels are used, and otherwise stays whole."""
        if not isinstance(cell, str):
            return self._read(cell, are_asked_for)
        if (cell, are_asked_for) not in self._known:
            self._known[cell, are_asked_for] = self._read(cell, are_asked_for)
        return self._known[cell, are_asked_for]

    def _read(self, cell: Any, are_asked_for: bool) -> list[str]:
        separator = self._data.label_separator
        if isinstance(cell, str) and separator and not is_printed_list(cell):
            if (inner := bracketed(cell)) is not None:
                # With a comma, it shows by itself that it is a list.
                cell = f"[{inner},]" if label_names(cell, separator) == [cell.strip()] and self._has_lists else cell
            elif self._is_auto and any(mark in cell for mark in MARKS):
                cell = self._divided(cell, are_asked_for)
        return label_names(cell, separator)

    def release(self) -> None:
        """Lets go of a source whose labels have not mattered, since `cells` may hold a whole parsed file."""
        if "_survey" not in vars(self) and self in self._data.training_labels:
            self._data.training_labels.clear()

    def _divided(self, cell: str, are_asked_for: bool) -> list[str]:
        divides, doubtful = self._verdict
        serve_as_captions = self._data.needs.texts and not self._survey.has_captions
        if doubtful and (are_asked_for or serve_as_captions or self._data.hold_out == "classes"):
            column = self._training if self._training and self._training._verdict.doubtful else self
            raise InputError(column._doubt())
        # A mark that was not judged stands only at the ends of cells.
        return divided(cell, (mark for mark in MARKS if divides.get(mark, doubtful is None)))

    def _doubt(self) -> str:
        divides, doubtful = self._verdict
        known = "".join(filter(divides.get, MARKS))
        cell, place = next((c, place) for c, place in self._survey.places.items() if doubtful in divided(c, known))
        every = "".join(mark for mark in MARKS if mark in known or mark in cell)
        return (
            f"{self._source}, {place}: {doubtful!r:.80} could be one label or several, and the other rows do not tell. "
            f"If it is one, pass --data.label_separator {repr(known) if known else 'null'}; "
            f"if it is several, --data.label_separator {every!r}."
        )

    @cached_property
    def _training(self) -> "LabelColumn | None":
        """A validation or test set is too small to be judged alone, and must be read as the training set is."""
        return None if self._data.is_for_training else next(iter(self._data.training_labels), None)

    @cached_property
    def _verdict(self) -> Verdict:
        if self._training is None:
            return decide(self._survey.counts, {})
        if (known := self._training._verdict).doubtful:
            return known
        return decide(self._survey.counts + self._training._survey.counts, known.divides)

    @cached_property
    def _has_lists(self) -> bool:
        """Whether [dog] is a list of one: beside [dog, sea] or [], or if a separator is named and all cells are so."""
        inners = [bracketed(cell) for cell in self._survey.places]
        if any(inner == "" or "," in inner for inner in inners if inner is not None):
            return True
        if self._training and self._training._survey.places:
            return self._training._has_lists
        return not self._is_auto and None not in inners

    @cached_property
    def _survey(self) -> _Survey:
        counts, places, has_captions = Counter[str](), dict[str, str](), False
        # The rows of an image's several captions count once.
        for _, (first, *others) in groupby(self._cells(), lambda cell: (cell.image, cell.labels)):
            has_captions = has_captions or any(cell.has_caption for cell in (first, *others))
            if isinstance(first.labels, str) and not is_printed_list(first.labels):
                if cell := first.labels.strip():
                    places.setdefault(cell, first.place)
                    counts.update([cell] * (bracketed(cell) is None))
            else:
                with suppress(TypeError):  # It is explained when its row is read.
                    counts.update(name for name in label_names(first.labels, None) if set(name).isdisjoint(MARKS))
        return _Survey(counts, places, has_captions)
