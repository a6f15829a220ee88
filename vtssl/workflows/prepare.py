"""`vtssl prepare`: public data sets in their official layouts, and any source packed into webdataset tars."""

from dataclasses import replace
from pathlib import Path

import yaml

from vtssl.console import log, say_next
from vtssl.data.records import distinct_classes
from vtssl.data.sources.download import Archive, fetch_and_unpack
from vtssl.data.sources.listing import Request
from vtssl.data.sources.shards.catalogue import DESCRIPTION
from vtssl.data.sources.shards.writing import pack
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.formats.files import locked, new_folder, write_versioned
from vtssl.registry import Needs
from vtssl.settings.sections import Data

DATA_SETS = yaml.safe_load(Path(__file__).with_name("archives.yaml").read_bytes())


def prepare(name: str, out: Path, mirror: str | None, year: int = 2017) -> None:
    official = DATA_SETS.get(name) or DATA_SETS[f"{name}-{year}"]
    server = (mirror or official["server"]).rstrip("/")
    with locked(out, f"Another download is filling {out}. Wait for it to end."):
        for path, size, sha256 in official["archives"]:
            fetch_and_unpack(Archive(f"{server}/{path}", size, sha256), out)
    log.info(f"Done. You may delete {out / 'archives'}.")
    say_next("pretrain", "--config", name, "--data.root", out)


def pack_shards(
    data: Data, out: Path, shard_size: int, needs: Needs = Request.needs, short_side: int | None = None
) -> None:
    if shard_size < 1:
        raise InputError(f"--shard-size is {shard_size}, but must be at least 1.")
    if short_side is not None and short_side < 8:
        raise InputError(f"--short-side is {short_side}, but must be at least 8.")
    with new_folder(out) as partial:
        # Nothing is left out of the shards. Whoever trains on them leaves out the copies.
        source = Splits(replace(data, allow_overlap=True), needs, labels=True)
        found = {"train": source.train, "val": source.val, "test": source.test if source.has_test else None}
        splits = {name: records for name, records in found.items() if records}
        description = {
            "classes": distinct_classes(name for records in splits.values() for name in records.classes),
            "multi_label": any(records.multi_label for records in splits.values()),
            "splits": {
                name: pack(rows, partial, name, shard_size, data.max_bad_share, short_side)
                for name, rows in splits.items()
            },
        }
        write_versioned(partial / DESCRIPTION, description)
    counts = " and ".join(f"{len(records)} {name}" for name, records in splits.items())
    log.info(f"Packed {counts} images.")
    say_next("pretrain", "--data.train", out)
