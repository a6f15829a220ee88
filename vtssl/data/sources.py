"""From the `data` settings to the records of each split."""

from pathlib import Path
from typing import NamedTuple

from vtssl.config import Data
from vtssl.data.readers import coco
from vtssl.data.records import Records
from vtssl.errors import InputError


class Splits(NamedTuple):
    train: Records
    val: Records | None


def read_splits(data: Data, labels: bool = False) -> Splits:
    """`labels` asks for them where they cost extra: COCO's are five times the size of its captions."""
    if data.root is None:
        raise InputError("There is no data to read. Set --data.root.")
    train, val = (coco.read_official(Path(data.root), data.year, split, labels) for split in ("train", "val"))
    if not train:
        raise InputError(f"{data.root} has no training images. Download them: vtssl prepare coco")
    return Splits(train, val or None)
