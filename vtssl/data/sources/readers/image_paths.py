"""From a cell of a manifest to the files of its images."""

import os
import posixpath
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from vtssl.data.images.decoding import NO_NAME, SUFFIXES, StoredImage, is_image_name
from vtssl.data.sources.listing import Request
from vtssl.data.sources.readers.cells import bracketed, captions_in, is_printed_list
from vtssl.errors import InputError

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
_QUERY = re.compile(rf"(?=[?#])(?:{_AFTER_AN_ENDING})[?#][^/\s<>\"]*$", re.IGNORECASE)
_HOST = re.compile(r"^\w+://[^/]*")


def names_an_image(cell: str) -> bool:
    """Whether a cell ends as an image's name does, or its URL, as in a.jpg?v=2."""
    return is_image_name(cell) or ("?" in cell and bool(_QUERY.search(cell)))


class ImageFolder:
    """Paths start from data.images, or else from the manifest's folder.

    An export may hold the paths that the images had on a server. The end of such a path is looked for in data.images,
    and what is cut off its start is then cut off all others alike, so that a missing image is not taken for another.
    """

    def __init__(self, manifest: Path, data: Request, folder: Path | None = None) -> None:
        self.path = str(folder or data.images or manifest.parent)
        self._manifest, self._reads_images, self._has_downloads = manifest, data.needs.images, bool(data.images)
        self._searches_left = _MOST_SEARCHES if data.images else 0
        self._starts: set[str] = set()
        self._start_of: dict[int, str] = {}
        self._stems: dict[str, dict[str, list[str]]] = {}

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
            return StoredImage(f"{NO_NAME}{place})", self.path)
        start = self._start(name) if self._has_downloads and _FROM_A_ROOT.match(name) else ""
        if "://" in (name := name.removeprefix(start)) and not self._has_downloads:
            return StoredImage(name, self.path)
        name, start = self._on_disk(posixpath.normpath(name), place), _HOST.sub("", start)
        if start and (other := self._start_of.setdefault(hash(name), start)) != start:
            raise InputError(
                f"{self._manifest}, {place}: {start}{name} and {other}{name} would both be {Path(self.path, name)}. "
                "Copy the images with their folders, as `wget -x` does."
            )
        return StoredImage(name, self.path)

    def _start(self, name: str) -> str:
        """The start that is cut off: a known one, or else the shortest without which `name` is found."""
        first = _END_OF_A_NAME.split(name[:4096], maxsplit=1)[0]  # A start holds no whole name of another image.
        starts = [name[: match.end()] for match in _BEFORE_A_NAME.finditer(first)]
        if known := next(filter(self._starts.__contains__, starts), None):
            return known
        for start in ["", *starts] if self._searches_left else ():
            if StoredImage(self._on_disk(name.removeprefix(start), "a path"), self.path).exists():
                self._starts |= {start} - {""}
                self._searches_left -= not start
                return start
        self._searches_left = max(0, self._searches_left - 1)
        return ""

    def _on_disk(self, name: str, place: str) -> str:
        """The file that is meant by the end of a URL, or by an id that has no ending."""
        if not self._reads_images or (is_image_name(name) and "%" not in name):
            return name
        for own in (name, bare := _QUERY.sub("", name), unquote(bare)):
            if os.path.isfile(os.path.join(self.path, own)):  # noqa: PTH113, PTH118, as pathlib is slow.
                return own
        # pandas writes 7100.0 in a column that has gaps.
        folder, stem = posixpath.split(unicodedata.normalize("NFC", re.sub(r"^(\d+)\.0$", r"\1", bare)))
        if len(files := self._files_by_stem(folder).get(stem, [])) > 1:
            raise InputError(
                f"{self._manifest}, {place}: {name} could be {' or '.join(sorted(files))}. Give its ending."
            )
        return posixpath.join(folder, files[0]) if files else bare

    def _files_by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._stems:
            stems = self._stems.setdefault(folder, {})
            with suppress(OSError, ValueError):
                for name in filter(is_image_name, os.listdir(Path(self.path, folder))):  # noqa: PTH208
                    stems.setdefault(unicodedata.normalize("NFC", name.rpartition(".")[0]), []).append(name)
        return self._stems[folder]
