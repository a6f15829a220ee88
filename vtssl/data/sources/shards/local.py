"""Shards on a disk. They are indexed, so that any sample can be read alone, as from a folder."""

import json
import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from vtssl.console import track
from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Record
from vtssl.data.sources.listing import Listing, Request, Row, SplitReaders
from vtssl.data.sources.scratch import cache_folder
from vtssl.data.sources.shards import remote
from vtssl.data.sources.shards.catalogue import Catalogue, Shard, catalogues, is_url
from vtssl.data.sources.shards.samples import MAX_TEXT_BYTES, check_end, damaged, describe, key_and_kind
from vtssl.errors import InputError, first_line
from vtssl.seeds import stable_hash

# Raise it when `_scan` or `describe` changes what it returns.
_INDEX_VERSION = 1


def read(source: str | Path, data: Request) -> SplitReaders:
    return {split: partial(_listing, catalogue, data) for split, catalogue in catalogues(str(source)).items()}


def _listing(catalogue: Catalogue, data: Request) -> Listing:
    def rows() -> Iterator[Row]:
        for shard in track(catalogue.shards, "Indexing shards", len(catalogue.shards)):
            # Evaluation needs every row at hand, so it downloads what training would stream.
            path = remote.download(shard.address) if is_url(shard.address) else Path(shard.address)
            _check_size(path, shard)
            samples = _scan(path, shard.address, data) if is_url(shard.address) else _remembered(path, data)
            for key, offset, size, name, captions, labels in samples:
                image = StoredImage(name, str(path), offset, size)
                yield Row(f"{path.name}, sample {key}", Record(image, captions, labels))

    return Listing(catalogue.source, rows(), catalogue.classes, catalogue.multi_label)


def _check_size(path: Path, shard: Shard) -> None:
    if not path.is_file():
        raise InputError(f"The shard {shard.address} is missing.")
    if shard.size not in (None, path.stat().st_size):
        raise damaged(shard.address, f"it has {path.stat().st_size} bytes, and was packed with {shard.size}")


def _remembered(path: Path, data: Request) -> list[Any]:
    """A shard's samples, cached until the file changes, since scanning millions of headers takes minutes."""
    status = path.stat()
    settings = (data.encoding, data.caption_column, data.label_column, data.label_separator)
    stamp = [_INDEX_VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns, *settings]
    cached = cache_folder() / "shards" / f"{stable_hash(path.resolve()):x}.json"
    with suppress(OSError, ValueError):
        known, samples = json.loads(cached.read_bytes())
        if known == stamp:
            return samples
    samples = _scan(path, str(path), data)
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        own = cached.with_suffix(f".{os.getpid()}")
        own.write_text(json.dumps([stamp, samples]))
        own.replace(cached)
    return samples


def _scan(path: Path, shard: str, data: Request) -> list[Any]:
    """Lists a shard's samples. Members of one key need not be adjacent, since `tar` packs a folder in any order."""
    images: list[tuple[str, tarfile.TarInfo]] = []
    beside: dict[str, dict[str, bytes]] = {}
    with path.open("rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for member in filter(tarfile.TarInfo.isreg, tar):
                    key, kind = key_and_kind(member.name)
                    if kind == "image":
                        images.append((key, member))
                    elif kind and member.size > MAX_TEXT_BYTES:
                        raise InputError(f"{member.name} in {shard} has more than {MAX_TEXT_BYTES:,} bytes.")
                    elif kind:
                        beside.setdefault(key, {})[kind] = cast(IO[bytes], tar.extractfile(member)).read()
                file.seek(tar.offset)
        except tarfile.TarError as error:
            raise damaged(shard, first_line(error)) from None
        check_end(shard, file)
    return [
        (key, member.offset_data, member.size, *describe(member.name, beside.get(key, {}), shard, data))
        for key, member in images
    ]
