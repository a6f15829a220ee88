"""CIFAR-10's binary files. The Python version is pickled, and so is not read."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from vtssl.data.records import Record, Row
from vtssl.data.sources.listing import Listing, Request, SplitReaders, val_as_test
from vtssl.data.sources.readers.text import read_lines
from vtssl.data.sources.scratch import ImageStore
from vtssl.errors import InputError

_PATTERNS = {"train": "data_batch_*.bin", "val": "test_batch.bin"}
_ROW = np.dtype([("label", np.uint8), ("pixels", np.uint8, (3, 32, 32))])
# With this header the pixels are an image file like any other.
_PPM = b"P6 32 32 255\n"
_REMEDY = "Download it again with `vtssl prepare cifar10`."


def fits(root: Path, data: Request) -> bool:
    return any(_folder(root).glob(_PATTERNS["train"]))


def read_official(root: Path, data: Request) -> SplitReaders:
    folder = _folder(root)
    files = {split: sorted(folder.glob(pattern)) for split, pattern in _PATTERNS.items()}
    parts: SplitReaders = {
        split: partial(_listing, folder / _PATTERNS[split], found) for split, found in files.items() if found
    }
    return val_as_test(parts)


def _folder(root: Path) -> Path:
    return inner if (inner := root / "cifar-10-batches-bin").is_dir() else root


def _listing(source: Path, files: list[Path]) -> Listing:
    if not (names := source.with_name("batches.meta.txt")).exists():
        raise InputError(f"{names}, which names the classes, is missing. {_REMEDY}")
    classes = [line.strip() for line in read_lines(names, "utf-8") if line.strip()]

    def rows() -> Iterator[Row]:
        for file in files:
            stored = np.fromfile(file, _ROW)
            if not len(stored) or stored.nbytes != file.stat().st_size or stored["label"].max() >= len(classes):
                raise InputError(f"{file} is cut, or is not one of CIFAR-10's binary files. {_REMEDY}")
            store = ImageStore(file.name)
            for row, (label, pixels) in enumerate(stored):
                image = store.add(f"{file.stem}/{row:05d}.ppm", _PPM + pixels.transpose(1, 2, 0).tobytes())
                yield Row(image.name, Record(image, labels=[classes[label]]))

    return Listing(str(source), rows(), classes)
