"""Shards on a disk. They are indexed, so that any sample can be read alone, as from a folder."""

import json
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from vtssl.console import track
from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Record, Row
from vtssl.data.sources.listing import Listing, Request, SplitReaders, check_rows
from vtssl.data.sources.parts import joined
from vtssl.data.sources.readers.labels import LabelCell, LabelColumn
from vtssl.data.sources.scratch import cache_folder
from vtssl.data.sources.shards import remote
from vtssl.data.sources.shards.catalogue import Catalogue, Shard, catalogues, is_url
from vtssl.data.sources.shards.samples import MAX_TEXT_BYTES, Member, check_end, damaged, member_of, samples_of
from vtssl.data.sources.split_names import FolderSplits, may_name_a_split, split_in, split_of, splits_of_column
from vtssl.errors import InputError, first_line
from vtssl.formats.files import atomic
from vtssl.seeds import stable_hash

# Raise it when `_scan` or `samples_of` changes what it returns.
_INDEX_VERSION = 4


def read(source: str | Path, data: Request) -> SplitReaders:
    found = catalogues(str(source), data)
    if not data.finds_splits or is_url(str(source)):
        # Nothing may look into the training shards' labels if that would download a stream.
        training = "train" if data.is_for_training and not is_url(str(source)) else None
        return {
            split: partial(_listing, own, _label_column(own, replace(data, is_for_training=split == training)), data)
            for split, own in found.items()
        }
    if found.keys() == {"train"}:
        return _divided(found["train"], data)
    return joined({split: (own.source, partial(_divided, own)) for split, own in found.items()}, data)


def _divided(whole: Catalogue, data: Request) -> SplitReaders:
    """The splits that the samples' JSON or folders name. The first shard shows whether they may name any."""
    _check_count(whole)
    labels = _label_column(whole, data)
    first, splits = list(_rows(whole._replace(shards=whole.shards[:1]), data)), list[str]()
    if any(split for split, _ in first):
        splits = splits_of_column(((row.place, split) for split, row in _rows(whole, data)), whole.source, data)
    if splits:
        return {name: partial(_listing, whole, labels, data, name, lambda split, _: split_of(split)) for name in splits}
    is_one_split = any(shard.size or split_in(Path(shard.address).name) for shard in whole.shards[:1])
    if not is_one_split and any(may_name_a_split(row.record.image.name) for _, row in first):
        folders = FolderSplits((row.record.image.name for _, row in _rows(whole, data)), whole.source)
        if folders.found:
            return {
                n: partial(_listing, whole, labels, data, n, lambda _, name: folders.split(name)) for n in folders.found
            }
    return {"train": partial(_listing, whole, labels, data)}


def _label_column(catalogue: Catalogue, data: Request) -> LabelColumn:
    def cells() -> Iterator[LabelCell]:
        for _, (place, (image, captions, cell), *_) in _rows(catalogue, data):
            yield LabelCell(place, image, cell, any(map(str.strip, captions)))

    return LabelColumn(catalogue.source, cells, data)


def _listing(
    catalogue: Catalogue,
    labels: LabelColumn,
    data: Request,
    only: str = "",
    split_by: Callable[[str, str], str | None] = lambda *_: "",
) -> Listing:
    def rows(with_labels: bool) -> Iterator[Row]:
        for split, (place, (image, captions, cell), ids, fields) in _rows(catalogue, data):
            if split_by(split, image.name) == only:
                try:
                    names = labels.names(cell, with_labels) if isinstance(cell, str) else cell
                except TypeError as error:
                    raise InputError(f"{place}: {error}.") from None
                yield Row(place, Record(image, captions, names), ids, fields if data.wants_fields else {})

    source = catalogue.source + (f" ({only})" if only else "")
    plain = Listing(source, rows(False), catalogue.classes, catalogue.multi_label)
    return plain._replace(with_labels=lambda: plain._replace(rows=rows(True)))


def _rows(catalogue: Catalogue, data: Request) -> Iterator[tuple[str, Row]]:
    """Each row, after the split that its JSON names, if any. Its labels may still be the text of a cell."""
    _check_count(catalogue)
    for shard in track(catalogue.shards, "Indexing shards", len(catalogue.shards)):
        # Evaluation needs every row at hand, so it downloads what training would stream.
        path = remote.download(shard.address) if is_url(shard.address) else Path(shard.address)
        _check_size(path, shard)
        samples = _scan(path, shard.address, data) if is_url(shard.address) else _remembered(path, data)
        for key, offset, size, name, captions, labels, split, ids, fields in samples:
            image = StoredImage(name, str(path), offset, size)
            yield split, Row(f"{path.name}, sample {key}", Record(image, captions, labels), ids, fields)


def _check_count(catalogue: Catalogue) -> None:
    check_rows(catalogue.source, sum(shard.images or 0 for shard in catalogue.shards))


def _check_size(path: Path, shard: Shard) -> None:
    if not path.is_file():
        raise InputError(f"The shard {shard.address} is missing.")
    if shard.size not in (None, path.stat().st_size):
        raise damaged(shard.address, f"it has {path.stat().st_size} bytes, and was packed with {shard.size}")


def _remembered(path: Path, data: Request) -> list[Any]:
    """A shard's samples, cached until the file changes, since scanning millions of headers takes minutes."""
    status = path.stat()
    settings = (data.encoding, data.caption_column, data.label_column, data.image_column, data.split_column)
    further = (data.caption_template, data.group_column)
    stamp = [_INDEX_VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns, *settings, *further]
    cached = cache_folder() / "shards" / f"{stable_hash(path.resolve()):x}.json"
    with suppress(OSError, ValueError):
        known, samples = json.loads(cached.read_bytes())
        if known == stamp:
            return samples
    samples = _scan(path, str(path), data)
    with suppress(OSError), atomic(cached) as unfinished:
        unfinished.write_text(json.dumps([stamp, samples]))
    return samples


def _scan(path: Path, shard: str, data: Request) -> list[Any]:
    """Lists a shard's samples. Members of one key need not be adjacent, since `tar` packs a folder in any order."""
    by_key: dict[str, list[tuple[Member, tarfile.TarInfo]]] = {}
    contents: dict[str, bytes] = {}
    with path.open("rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for entry in filter(tarfile.TarInfo.isreg, tar):
                    if not (member := member_of(entry.name)):
                        continue
                    by_key.setdefault(member.key, []).append((member, entry))
                    if not member.is_image:
                        if entry.size > MAX_TEXT_BYTES:
                            raise InputError(f"{entry.name} in {shard} has more than {MAX_TEXT_BYTES:,} bytes.")
                        contents[entry.name] = cast(IO[bytes], tar.extractfile(entry)).read()
                file.seek(tar.offset)
        except tarfile.TarError as error:
            raise damaged(shard, first_line(error)) from None
        check_end(shard, file)
    samples = [
        (key, own[position][1].offset_data, own[position][1].size, *described)
        for key, own in by_key.items()
        for position, described in samples_of([member for member, _ in own], contents, shard, data, whole_cells=True)
    ]
    return sorted(samples, key=lambda sample: sample[1])
