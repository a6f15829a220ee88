"""Plain text: a sentence a line, and an empty line between documents. One file, or a folder of them."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from vtssl.console import log
from vtssl.data.records import Row, document
from vtssl.data.sources.listing import Listing, Request, SplitReaders
from vtssl.data.sources.readers import flickr, table
from vtssl.data.sources.readers.folders import visible_files
from vtssl.data.sources.readers.text import read_lines
from vtssl.errors import InputError
from vtssl.threads import batched

# A file that is one document could have nothing held out, so it is taken in stretches. So is a book.
_STRETCH = 20
_LONGEST_DOCUMENT = 500


def read(path: Path, data: Request) -> SplitReaders:
    if data.needs.images:
        raise InputError(f"{path} is read as text, but this needs images. To train on text, try --config mlm.")
    return {"train": lambda: Listing(str(path), _folder(path, data) if path.is_dir() else _documents(path, data))}


def _documents(path: Path, data: Request, name: str = "", labels: Sequence[str] = ()) -> Iterator[Row]:
    has_several = sum(1 for _ in itertools.islice(_paragraphs(path, data), 2)) > 1
    for paragraph in _paragraphs(path, data):
        for lines in batched(paragraph, _LONGEST_DOCUMENT if has_several else _STRETCH):
            place = f"{name} line {lines[0][0]}".lstrip()
            yield Row(place, document([line for _, line in lines], labels, place))


def _paragraphs(path: Path, data: Request) -> Iterator[Iterator[tuple[int, str]]]:
    lines = enumerate(map(str.strip, read_lines(path, data.encoding)), start=1)
    return (group for has_text, group in itertools.groupby(lines, lambda line: bool(line[1])) if has_text)


def _folder(folder: Path, data: Request) -> Iterator[Row]:
    """Reads a folder of texts. Two or more subfolders are classes, and if labels are needed each file is one text."""
    names = _text_files(folder, data)
    strays = [name for name in names if "/" not in name]
    by_class = len({name.partition("/")[0] for name in names if "/" in name}) > 1
    if by_class and strays and data.needs.labels:
        raise InputError(f"{folder} has a folder for each class, but {strays[0]} is in none. Move it.")
    for name in names:
        labels = [name.partition("/")[0]] if by_class and not strays else []
        if labels and data.needs.labels:
            sentences = [line for paragraph in _paragraphs(folder / name, data) for _, line in paragraph]
            yield Row(name, document(sentences, labels, name))
        else:
            yield from _documents(folder / name, data, name, labels)


def _text_files(folder: Path, data: Request) -> list[str]:
    every = [above + name for above, files in visible_files(folder) for name in files]
    names = [name for name in every if name.lower().endswith(".txt")]
    for path in (folder / name for name in names if "/" not in name and not data.format):
        if flickr.fits(path, data) or table.fits(path, data):
            raise InputError(f"{folder} is read as prose, but {path.name} is a manifest. Name it: --data.train {path}")
    if names and (others := sorted(set(every) - set(names))):
        log.warning(f"{len(others)} files in {folder}, such as {others[0]}, do not end in .txt and are passed over.")
    return names
