"""The rows of a manifest that belong together: those with one id, of which often only the first is filled in."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from vtssl.data.records import class_key
from vtssl.data.sources.grouping import A_FEW
from vtssl.data.sources.listing import Request
from vtssl.data.sources.readers.cells import is_blank, phrase_of
from vtssl.data.sources.readers.column_names import matching
from vtssl.data.sources.readers.columns import Columns, Line
from vtssl.data.sources.readers.variants import Variants, has_variants

# A column called "group" or "product" that has more images than this for each value, on average, holds categories.
_MOST_IN_A_GROUP = 50
_VAGUE = ("group", "product")
_NO_ID = ("", "unknown", "tbd", "tba", "?")
_PARENT = ("parent", "parentsku")

Id = tuple[str, str]


class _Survey(NamedTuple):
    ignored: set[str]
    """The kinds of id whose columns hold something else."""
    pictured: set[Id]
    uncaptioned: set[Id]


class Products:
    """Gives the lines with their ids, and continued rows filled in. Only a table with ids is read more than once."""

    def __init__(self, lines: Callable[[], Iterable[Line]], data: Request) -> None:
        self._lines, self._data = lines, data
        self._titles: dict[tuple[str, ...], list[int]] = {}
        self._has_variants = lru_cache(64)(has_variants)
        if data.is_for_training:
            data.training_products[:] = [self]

    def lines(self) -> Iterator[Line]:
        for line in self._with_bare_rows_filled():
            if not line.columns.ids:
                yield line
                continue
            ids = [own for own in _ids(line) if own[0] not in self._survey.ignored]
            if not line.images() and self._data.needs.images and not self._survey.pictured.isdisjoint(ids):
                continue  # Such as a further size of a product.
            if self._title(line) is None and (head := next(filter(None, map(self._heads.get, ids)), None)):
                line = _filled(line, head)
            line = self._variants.applied(line) if self._has_variants(line.columns) else line
            yield line._replace(ids=[f"{kind} {value}" for kind, value in ids])

    def release(self) -> None:
        """Lets go of a source that has no ids, since `lines` may hold a whole parsed file."""
        if "_survey" not in vars(self) and self in self._data.training_products:
            self._data.training_products.clear()

    @cached_property
    def _variants(self) -> Variants:
        return Variants(self._lines())

    def _with_bare_rows_filled(self) -> Iterator[Line]:
        """Some shops leave out the id too, so that a further image stands alone in its row."""
        above = None
        for line in self._lines():
            if line.columns.ids:
                others = (cell for position, cell in enumerate(line.cells) if position not in line.columns.images)
                if above and all(map(is_blank, others)) and any(map(self._names_one_thing, _ids(above))):
                    line = _filled(line, above)
                above = line
            yield line

    @cached_property
    def _survey(self) -> _Survey:
        pictured, uncaptioned, kinds = set[Id](), set[Id](), defaultdict[str, set[int]](set)
        for line in self._with_bare_rows_filled():
            if (images := line.images()) or not self._data.needs.images:
                pictured.update(ids := _ids(line))
                uncaptioned.update(filter(self._names_one_thing, ids) if self._title(line) is None else ())
                for kind, _ in ids:
                    kinds[kind].add(hash(images[0] if images and isinstance(images[0], str) else line.place))
        # A validation set is too small to be judged alone, and must be grouped as the training set is.
        if not self._data.is_for_training and self._data.training_products:
            return _Survey(self._data.training_products[0]._survey.ignored, pictured, uncaptioned)
        ignored = set()
        for kind, examples in kinds.items() if self._data.group_column == Request.group_column else ():
            values = sum(own == kind for own, _ in pictured)
            size = len(examples) / values
            if size > A_FEW if values < (5 if kind in _VAGUE else 2) else kind in _VAGUE and size > _MOST_IN_A_GROUP:
                ignored.add(kind)
                self._data.warn_once(
                    f"The column {kind} has only {values} value{'s' * (values > 1)} for {len(examples):,} examples, so "
                    f"it makes no groups. If each value must stay in one split, pass --data.group_column {kind}."
                )
        return _Survey(ignored, pictured, uncaptioned)

    @cached_property
    def _heads(self) -> dict[Id, Line | None]:
        """The row that those without a caption continue, wherever sorting has put it. None if the captions differ."""
        heads: dict[Id, Line | None] = {}
        for line in self._lines() if self._survey.uncaptioned else ():
            if (title := self._title(line)) is not None:
                for own in self._survey.uncaptioned.intersection(_ids(line, inherited=False)):
                    if (first := heads.setdefault(own, line)) and self._title(first) != title:
                        heads[own] = None
        return heads

    def _names_one_thing(self, own: Id) -> bool:
        """Two images of a patient may be of different studies, and two of a group of different colours."""
        return not own[0].startswith(("patient", "group", "itemgroup"))

    def _title(self, line: Line) -> list[object] | None:
        """The cells that name what the row shows, or None if they are empty."""
        if (names := tuple(line.columns.names)) not in self._titles:
            self._titles[names] = _title_positions(line.columns)
        cells = list(map(line.cell, self._titles[names]))
        return None if all(map(is_blank, cells)) else cells


def _title_positions(columns: Columns) -> list[int]:
    """A variant's row may fill some of a template's columns, so the usual column of captions tells better."""
    if columns.caption is not None:
        return [columns.caption]
    return matching(columns.names, "caption", Request()) or matching(columns.names, "caption", columns.data)


def _ids(line: Line, inherited: bool = True) -> list[Id]:
    """Unless `inherited`, without that of the row's parent."""
    found = []
    for position, kind in line.columns.ids.items():
        # pandas writes 7100.0 in a column that has gaps.
        value = class_key(phrase_of(line.cell(position)).removesuffix(".0"))
        if value not in _NO_ID and (inherited or kind not in _PARENT):
            found.append(("sku", f"id:{value}") if kind == "id" else ("sku" if kind in _PARENT else kind, value))
    return found


def _filled(line: Line, head: Line) -> Line:
    own = dict(zip(line.columns.names, line.cells, strict=False))
    cells = [
        head.cell(position) if position not in head.columns.images and is_blank(own.get(name)) else own.get(name)
        for position, name in enumerate(head.columns.names)
    ]
    return Line(head.columns, cells, line.place)
