"""From a cell of a manifest to the files of its images."""

import posixpath
import re
from pathlib import Path

from vtssl.data.images.decoding import SUFFIXES, StoredImage, is_image_name
from vtssl.data.sources.listing import Request
from vtssl.data.sources.readers.cells import bracketed, captions_in, is_printed_list

_FROM_A_ROOT = re.compile(r"/|[A-Za-z]:/|\w+://")
# Label Studio writes /data/local-files/?d=folder/a.jpg.
_BEFORE_A_NAME = re.compile(r"/\?d=|/")
_MOST_SEARCHES = 100
_AFTER_AN_ENDING = "|".join(f"(?<={re.escape(suffix)})" for suffix in SUFFIXES)
# A comma, a semicolon or a space may be part of a name, so it counts only after one's end or before one's start.
_BETWEEN_NAMES = re.compile(
    rf"(?=[|,;\s])(?:(?:{_AFTER_AN_ENDING}|(?=[|\n]))[|,;\s]+|(?<![,;\s])[,;\s]++(?=[/\\]|[a-z]:[/\\]|\w++://))",
    re.IGNORECASE,
)
_MAY_BE_A_LIST = re.compile(r"[|,;\s\[{]")
_END_OF_A_NAME = re.compile(rf"(?:{_AFTER_AN_ENDING})(?![\w/.-])", re.IGNORECASE)


class ImageFolder:
    """Paths start from data.images, or else from the manifest's folder.

    An export may hold the paths that the images had on a server. The end of such a path is looked for in data.images,
    and what is cut off its start is then cut off all others alike, so that a missing image is not taken for another.
    """

    def __init__(self, manifest: Path, data: Request, folder: Path | None = None) -> None:
        self.path = str(folder or data.images or manifest.parent)
        self._searches_left = _MOST_SEARCHES if data.images else 0
        self._starts: list[str] = []

    def names(self, cell: str) -> list[str]:
        """The names in a cell, which may list several. A file that has all of the cell as its name is one."""
        if not _MAY_BE_A_LIST.search(cell):
            return [cell]
        if is_printed_list(cell := cell.strip()):
            return captions_in(cell)
        inner = bracketed(cell)
        names = _BETWEEN_NAMES.split(inner if inner and is_image_name(inner) else cell)
        if names == [cell] or StoredImage(cell.replace("\\", "/"), self.path).exists():
            return [cell]
        return names

    def image(self, name: str, place: str) -> StoredImage:
        name = name.strip().replace("\\", "/")
        if not name:
            return StoredImage(f"(no name in {place})", self.path)
        if (self._starts or self._searches_left) and _FROM_A_ROOT.match(name):
            name = name.removeprefix(next(filter(name.startswith, self._starts), None) or self._search(name))
        return StoredImage(name if "://" in name else posixpath.normpath(name), self.path)

    def _search(self, name: str) -> str:
        """The shortest start without which `name` is found. It holds no whole name of another image."""
        if self._searches_left:
            self._searches_left -= 1
            first = _END_OF_A_NAME.split(name[:4096], maxsplit=1)[0]
            for end in [0, *(match.end() for match in _BEFORE_A_NAME.finditer(first))]:
                if StoredImage(name[end:], self.path).exists():
                    self._starts += [name[:end]] if end else []
                    return name[:end]
        return ""
