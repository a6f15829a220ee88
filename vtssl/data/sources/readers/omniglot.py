"""Omniglot: the two official zips, or the folders in them. A class is a character of an alphabet."""

import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from vtssl.data.images.decoding import StoredImage, is_image_name
from vtssl.data.records import Record, Row
from vtssl.data.sources.listing import Listing, Request, SplitReaders, val_as_test
from vtssl.data.sources.readers.folders import image_files, is_visible
from vtssl.data.sources.scratch import ImageStore
from vtssl.errors import InputError, first_line

_SPLITS = {"train": "images_background", "val": "images_evaluation"}


def fits(root: Path, data: Request) -> bool:
    return bool(_sources(root))


def read_official(root: Path, data: Request) -> SplitReaders:
    return val_as_test({split: partial(_listing, source) for split, source in _sources(root).items()})


def _sources(root: Path) -> dict[str, Path]:
    # torchvision keeps it in omniglot-py. A zip wins, since its folder may be only partly unpacked.
    places = [(folder, suffix) for folder in (root, root / "omniglot-py") for suffix in (".zip", "")]
    found = {split: [folder / f"{name}{suffix}" for folder, suffix in places] for split, name in _SPLITS.items()}
    return {split: next(filter(Path.exists, paths)) for split, paths in found.items() if any(map(Path.exists, paths))}


def _listing(source: Path) -> Listing:
    def rows() -> Iterator[Row]:
        in_folder = (StoredImage(name, str(source)) for name, _ in image_files(source))
        for image in in_folder if source.is_dir() else _members(source):
            parts = PurePosixPath(image.name).parts[-3:]
            if len(parts) < 3:
                raise InputError(f"{source} holds {image.name}, but a drawing belongs in <alphabet>/<character>/.")
            yield Row(image.name, Record(image, labels=["/".join(parts[:2])]))

    return Listing(str(source), rows())


def _members(archive: Path) -> Iterator[StoredImage]:
    store = ImageStore(archive.name)
    try:
        with zipfile.ZipFile(archive) as opened:
            for name in sorted(opened.namelist(), key=lambda name: name.split("/")):
                if is_image_name(name) and all(map(is_visible, name.split("/"))):
                    yield store.add(name.removeprefix(f"{archive.stem}/"), opened.read(name))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{archive} is damaged ({first_line(error)}). Download it again.") from None
