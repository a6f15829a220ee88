"""The names that people give to splits, in a column, a folder or a file's name."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

from vtssl.data.sources.listing import Request
from vtssl.errors import InputError

SPLITS = ("train", "val", "test")

# As in Hugging Face's data sets, eval is the test set and dev the validation set.
_SPELLINGS = {
    "test": "test|testing|eval|evaluation|holdout",
    "val": "val|valid|validation|dev",
    "train": "train|training|trainval|restval",
}
_FILLERS = "(?:set|data|split|images?|imgs?|seg){0,3}"
_LETTERS = re.compile(r"[^\W\d_]+")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_IGNORE = "To treat all of it as one set, pass --data.split_column null."


@lru_cache(4096)
def split_of(name: str) -> str | None:
    """The split that a whole name stands for, as Training, val2017 and test_set do, and train_station does not."""
    letters = "".join(_LETTERS.findall(name.casefold()))
    return next(
        (s for s, words in _SPELLINGS.items() if re.fullmatch(f"{_FILLERS}(?:{words}){_FILLERS}", letters)), None
    )


def splits_in(name: str) -> list[str]:
    """The splits that the words of a name stand for, as in coco-val-0001.tar. The test split comes first."""
    found = set(map(split_of, _WORDS.findall(name)))
    return [split for split in _SPELLINGS if split in found]


def split_in(name: str) -> str | None:
    return next(iter(splits_in(name)), None)


def splits_among(folders: Iterable[str]) -> dict[str, str]:
    """The folders that name a split, by themselves or where they differ, as cars_train and cars_test do."""
    found, alike = {}, dict[tuple[str, ...], dict[str, str]]()
    for name in folders:
        if split := split_of(name):
            found[name] = split
        elif len(own := splits_in(name)) == 1:
            alike.setdefault(tuple(word for word in _WORDS.findall(name) if not split_of(word)), {})[name] = own[0]
    for group in alike.values():
        found |= group if {"train"} < set(group.values()) else {}
    return found


def splits_of_column(cells: Iterable[tuple[str, str]], source: str, data: Request) -> list[str]:
    """The splits that a column assigns, from the place and the value of each cell. Empty if it assigns none."""
    found, odd = _found((place, value, split_of(value)) for place, value in cells)
    if odd and (found or data.split_column != Request.split_column):
        place, value = odd
        raise InputError(
            f"{source}, {place}: the split is {repr(value[:30]) if value else 'empty'}, but must be "
            f"train, val or test. {_IGNORE}"
        )
    if odd and odd[1]:
        data.warn_once(f"The split column of {source} is ignored: it has {odd[1][:30]!r}, and not train, val or test.")
    return found


class FolderSplits:
    """The splits that the folders in images' paths stand for. A folder train with no val or test is just a class."""

    def __init__(self, paths: Iterable[str], source: str) -> None:
        examples = {path.rpartition("/")[0]: path for path in paths if path}
        parts = {folder: folder.split("/") for folder in examples}
        # What all paths start with, such as /home/dev, says nothing.
        shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*parts.values(), strict=False)))
        named = splits_among({name for own in parts.values() for name in own[shared:]})
        self._splits, self._classes = dict[str, str | None](), dict[str, str]()
        for folder, own in parts.items():
            at = next((depth for depth in range(shared, len(own)) if own[depth] in named), None)
            self._splits[folder] = None if at is None else named[own[at]]
            below = [] if at is None else own[at + 1 + (own[at + 1 : at + 2] == [own[at]]) :]
            self._classes[folder] = next(iter(below or own[shared:at]), "")
        found, odd = _found(("", examples[folder], split) for folder, split in self._splits.items())
        self.found = found if {"train"} < set(found) else []
        if self.found and odd:
            raise InputError(f"{source} has folders for {' and '.join(found)}, but {odd[1]} is in none. {_IGNORE}")

    def split(self, path: str) -> str | None:
        return self._splits.get(path.rpartition("/")[0])

    def class_of(self, path: str) -> str:
        """The first folder below the split's, or else the first above it. It may be empty."""
        return self._classes[path.rpartition("/")[0]]


def may_name_a_split(path: str) -> bool:
    return bool(split_in(path.rpartition("/")[0]))


def _found(rows: Iterable[tuple[str, str, str | None]]) -> tuple[list[str], tuple[str, str] | None]:
    """The splits that occur, and the first row that is in none. One with a value goes before an empty one."""
    seen, odd = set(), None
    for place, value, split in rows:
        seen.add(split)
        if split is None and (odd is None or (value and not odd[1])):
            odd = place, value
    return [split for split in SPLITS if split in seen], odd
