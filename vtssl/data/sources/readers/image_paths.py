"""From the name of an image in a manifest to its file."""

import posixpath
import re
from pathlib import Path

from vtssl.data.images.decoding import StoredImage
from vtssl.data.sources.listing import Request

_FROM_A_ROOT = re.compile(r"/|[A-Za-z]:/|\w+://")
# Label Studio writes /data/local-files/?d=folder/a.jpg.
_BEFORE_A_NAME = re.compile(r"/\?d=|/")
_MOST_SEARCHES = 100


class ImageFolder:
    """Paths start from data.images, or else from the manifest's folder.

    An export may hold the paths that the images had on a server. The end of such a path is looked for in data.images,
    and what is cut off its start is then cut off all others alike, so that a missing image is not taken for another.
    """

    def __init__(self, manifest: Path, data: Request, folder: Path | None = None) -> None:
        self.path = str(folder or data.images or manifest.parent)
        self._searches_left = _MOST_SEARCHES if data.images and data.version > 1 else 0
        self._starts: list[str] = []

    def image(self, name: str, place: str) -> StoredImage:
        name = name.strip().replace("\\", "/")
        if not name:
            return StoredImage(f"(no name in {place})", self.path)
        if (self._starts or self._searches_left) and _FROM_A_ROOT.match(name):
            name = name.removeprefix(next(filter(name.startswith, self._starts), None) or self._search(name))
        return StoredImage(name if "://" in name else posixpath.normpath(name), self.path)

    def _search(self, name: str) -> str:
        """The shortest start without which `name` is found."""
        if self._searches_left:
            self._searches_left -= 1
            for end in [0, *(match.end() for match in _BEFORE_A_NAME.finditer(name[:4096]))]:
                if StoredImage(name[end:], self.path).exists():
                    self._starts += [name[:end]] if end else []
                    return name[:end]
        return ""
