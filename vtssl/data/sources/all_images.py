"""Every image of a source, whatever its split, captions and labels."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vtssl.data.images.decoding import StoredImage, is_image_name
from vtssl.data.sources.formats import READERS, open_source
from vtssl.data.sources.listing import AlsoVal, Request
from vtssl.data.sources.readers import coco, folders
from vtssl.data.sources.shards.catalogue import DESCRIPTION
from vtssl.registry import Needs
from vtssl.settings.sections import Source


def all_images(source: str, data: Source, key: str) -> Iterator[StoredImage]:
    """Yields each image once. `source` may also be one image, and `key` is its name in messages."""
    request = Request.of(replace(data, split_column=None), Needs(images=True))
    path = Path(source)
    if is_image_name(source) and path.is_file():
        yield StoredImage(source, "")
    elif _holds_image_files(path, request):
        # Not through the readers, which would refuse folders that make no sense as splits or classes.
        files = folders.image_files(path, warn=not coco.fits(path, request))
        yield from (StoredImage(name, source) for name, _ in files)
    else:
        parts = [read for read in open_source(source, request, key).values() if not isinstance(read, AlsoVal)]
        yield from dict.fromkeys(row.record.image for read in parts for row in read().checked_rows())


def _holds_image_files(path: Path, data: Request) -> bool:
    """Whether a path is a folder with images in it, and nothing asks for it to be read as anything else."""
    other_format = data.format and READERS.get(data.format) is not folders.read
    if not path.is_dir() or other_format or data.year or data.images or data.image_column:
        return False
    return not (path / DESCRIPTION).exists() and any(folders.image_files(path, warn=False))
