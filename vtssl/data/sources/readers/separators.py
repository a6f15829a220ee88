"""Whether a comma, a semicolon or a bar divides labels, as in `cat, dog`, or is part of one, as in `Home, Garden`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

MARKS = "|;,"

_COMMA_AS_IN_A_NAME = re.compile(r",\s|\d,\d")
# Among many images, two rare labels are often never apart by chance.
_RARE = 0.01
_ALONE = -1


class Verdict(NamedTuple):
    divides: dict[str, bool]
    """For each mark that stands between two words."""
    doubtful: str | None = None
    """A cell, or a part of one, that could be read either way. Its mark is left out of `divides`."""


def divided(cell: str, marks: Iterable[str]) -> list[str]:
    """The parts of a cell between `marks`, other than those within brackets or at the end of &amp; and the like."""
    pieces = re.findall(
        rf"(?:\([^()]*\)|\[[^\[\]]*\]|&(?:amp|nbsp|quot|apos|[lg]t|#\d+);|[^\0{''.join(marks)}])+", cell
    )
    return [piece.strip() for piece in pieces if piece.strip()]


def decide(cells: Counter[str], known: dict[str, bool]) -> Verdict:
    """`cells` counts the images that have each. A mark that is `known` is not judged again."""
    divides, rare = dict(known), max(2, _RARE * cells.total())
    for mark in MARKS:
        pieces = {cell: divided(cell, mark) for cell in cells}
        if mark not in known and any(len(own) > 1 for own in pieces.values()):
            if isinstance(found := _judged(mark, pieces, cells, rare), str):
                return Verdict(divides, found)
            divides[mark] = found
        if divides.get(mark):
            whole, cells = cells, Counter()
            for cell, count in whole.items():
                cells.update(dict.fromkeys(pieces[cell], count))
    return Verdict(divides)


def _judged(mark: str, pieces: dict[str, list[str]], counts: Counter[str], rare: float) -> bool | str:
    """Whether `mark` divides labels, or else a cell in doubt. Labels occur apart, and the words of a name do not."""
    joined = [cell for cell, _ in counts.most_common() if len(pieces[cell]) > 1]
    homes, places = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    together, images = Counter[tuple[str, str]](), Counter[str]()
    for number, row in enumerate(dict.fromkeys(map(tuple, pieces.values()))):
        for place, piece in enumerate(row):
            homes[piece].add(number)
            places[piece].add(place if len(row) > 1 else _ALONE)
    for cell, own in pieces.items():
        images.update(dict.fromkeys(own, counts[cell]))
        together.update(dict.fromkeys(pairwise(own), counts[cell]) if f"{mark} " in cell else {})

    def recurs(cell: str) -> list[bool]:
        return [len(homes[piece]) > 1 for piece in pieces[cell]]

    def is_a_list(cell: str) -> bool:
        # Home recurs in `Home, Garden` and `Home, Kitchen` too, but never alone or in another place.
        by_place = mark == "," and _COMMA_AS_IN_A_NAME.search(cell)
        return any(len((places if by_place else homes)[piece]) > 1 for piece in pieces[cell])

    repeats = sum(map(counts.__getitem__, joined)) >= 2 * len(joined)
    if mark == "," and repeats and all(", " in cell and not any(recurs(cell)) for cell in joined):
        return False
    if 2 * len(others := [cell for cell in joined if not is_a_list(cell)]) >= len(joined):
        return others[0]
    # As in 1,000 or `Paris, Texas`: what follows a comma is never a label by itself, nor the first of a list.
    only_follow = not any(places[piece] & {0, _ALONE} for cell in joined for piece in pieces[cell][1:])
    if mark == "," and only_follow and all(map(_COMMA_AS_IN_A_NAME.search, joined)):
        return joined[0]
    never_apart = {pair for pair, count in together.items() if rare <= count == max(map(images.__getitem__, pair))}
    suspects = [cell for cell in joined if never_apart.intersection(pairwise(pieces[cell]))]
    # `Home, Garden` beside `Garden` may be a class too, if it recurs and nothing else has Home.
    if not any(all(recurs(cell)) for cell in joined) and all(len(own - {_ALONE}) < 2 for own in places.values()):
        suspects += [cell for cell in joined if f"{mark} " in cell and counts[cell] >= rare]
    return suspects[0] if suspects else True
