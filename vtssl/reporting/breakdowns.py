"""Results in their parts: by query, by the value of a column, and by class."""

from collections import Counter
from typing import NamedTuple

from vtssl.reporting.figures import Figure, figure_of, parts
from vtssl.storage.runs import Result

_MOST_CLASSES, _NAMED = 24, 3


class ByValue(NamedTuple):
    name: str
    distinct: int
    figures: list[Figure]


class Matrix(NamedTuple):
    names: list[str]
    counts: list[list[int]]
    """A row for each true class."""
    has_rest: bool
    """Whether the last row and column are of all other classes."""
    note: str


def attribute_queries(result: Result) -> list[Figure]:
    """The worst come first, and of equal ones those that most images fit."""
    commonest = Counter(parts(result, "relevant")).most_common()
    found = (figure_of(result, f"query_precision/{text}", f"{text} ({count:,})") for text, count in commonest)
    return sorted(found, key=lambda figure: figure.value)


def recall_by_value(result: Result) -> list[ByValue]:
    columns = {name: ByValue(name, distinct, []) for name, distinct in parts(result, "values").items()}
    for part, count in parts(result, "captions").items():
        name, _, value = part.partition("=")
        columns[name].figures.append(figure_of(result, f"recall_at_5/{part}", f"{value} ({count:,})"))
    return [column for column in columns.values() if column.figures]


def weakest_values(result: Result) -> str:
    """A sentence on the values with the lowest recall, among those with enough captions to tell."""
    counts = {part: count for part, count in parts(result, "captions").items() if count >= 10}
    recalls = {part: recall for part in counts if (recall := result[f"recall_at_5/{part}"]) < 1}
    named = [f"{part} ({recalls[part]:.0%} of {counts[part]:,})" for part in sorted(recalls, key=recalls.__getitem__)]
    return f"Captions find their image among the first five least often for {', '.join(named[:_NAMED])}." * bool(named)


def commonest_mistakes(result: Result) -> str:
    named = [f"{true} as {given} ({count:,})" for (true, given), count in _mistakes(result).most_common(_NAMED)]
    return f"The commonest mistakes are {', '.join(named)}." * bool(named)


def confusion_matrix(result: Result) -> Matrix:
    """Of many classes, it has those of the commonest mistakes."""
    confusion, note = result["confusion"], commonest_mistakes(result) or "There are no mistakes."
    sizes = Counter({true: sum(row.values()) for true, row in confusion.items()})
    mistaken = (name for pair, _ in _mistakes(result).most_common() for name in pair)
    ranked = list(dict.fromkeys([*mistaken, *(name for name, _ in sizes.most_common())]))
    names = sorted(ranked[:_MOST_CLASSES], key=lambda name: -sizes[name])
    place, rest = {name: index for index, name in enumerate(names)}, len(ranked) - len(names)
    counts = [[0] * (len(names) + bool(rest)) for _ in range(len(names) + bool(rest))]
    for true, row in confusion.items():
        for given, count in row.items():
            counts[place.get(true, -1)][place.get(given, -1)] += count
    if rest:
        names.append(f"{rest:,} more")
        note += f" The classes of the commonest mistakes are shown, and the other {rest:,} are joined into one."
    return Matrix(names, counts, bool(rest), note)


def _mistakes(result: Result) -> Counter[tuple[str, str]]:
    rows = result.get("confusion", {}).items()
    return Counter({(true, given): count for true, row in rows for given, count in row.items() if given != true})
