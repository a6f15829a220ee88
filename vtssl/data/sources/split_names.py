"""The names that people give to splits, in a column, a folder or a file's name."""

import re
from collections.abc import Iterable
from functools import lru_cache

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
_IGNORE = "To treat all of it as one set, pass --data.split_column null."


@lru_cache(4096)
def split_of(name: str) -> str | None:
    """The split that a whole name stands for, as Training, val2017 and test_set do, and train_station does not."""
    letters = "".join(_LETTERS.findall(name.casefold()))
    return next(
        (s for s, words in _SPELLINGS.items() if re.fullmatch(f"{_FILLERS}(?:{words}){_FILLERS}", letters)), None
    )


def split_in(file_name: str) -> str | None:
    """The split that some word of a file's name stands for, as in coco-val-0001.tar."""
    found = set(map(split_of, _LETTERS.findall(file_name)))
    return next((split for split in _SPELLINGS if split in found), None)


def folder_split(path: str) -> str | None:
    """The split of the first folder in a relative path that has the name of one."""
    return None if path.startswith("/") else next(filter(None, map(split_of, path.split("/")[:-1])), None)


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


def splits_of_folders(paths: Iterable[str], source: str) -> list[str]:
    """The splits that the folders of these images stand for. A folder train with no val or test is just a class."""
    found, odd = _found(("", path, folder_split(path)) for path in paths if path)
    if len(found) < 2 or "train" not in found:
        return []
    if odd:
        raise InputError(f"{source} has folders for {' and '.join(found)}, but {odd[1]} is in none of them. {_IGNORE}")
    return found


def _found(rows: Iterable[tuple[str, str, str | None]]) -> tuple[list[str], tuple[str, str] | None]:
    """The splits that occur, and the first row that is in none. One with a value goes before an empty one."""
    seen, odd = set(), None
    for place, value, split in rows:
        seen.add(split)
        if split is None and (odd is None or (value and not odd[1])):
            odd = place, value
    return [split for split in SPLITS if split in seen], odd
