"""Records as webdataset tars. The bytes of an image are kept as they are, unless it is to be made smaller."""

import io
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from vtssl.console import log, track
from vtssl.data.images.decoding import BadImage, HeldImage, StoredImage, decode, is_image_name
from vtssl.data.records import Records
from vtssl.data.sources.digests import digest_of
from vtssl.data.sources.shards.index import write_index
from vtssl.data.sources.shards.samples import OWN_MARK
from vtssl.errors import InputError
from vtssl.formats.files import FORMAT_VERSION, sync
from vtssl.threads import in_threads

_LONGEST_JPEG = 65_500


def pack(
    records: Records, folder: Path, split: str, shard_size: int, max_bad_share: float, short_side: int | None = None
) -> list[dict[str, Any]]:
    """Writes <split>-000000.tar and so on, each with its index, and returns their entries for shards.json."""
    from webdataset import TarWriter  # It imports torch.

    samples = track(_samples(records, max_bad_share, short_side), f"Packing {split}", len(records))
    captioned, labelled = records.caption_counts() > 0, records.label_counts() > 0
    entries = []
    for number, start in enumerate(range(0, len(records), shard_size)):
        path, ends, digests = folder / f"{split}-{number:06d}.tar", [], []
        # An open file, since webdataset would take a name for a URL.
        with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
            for digest, sample in itertools.islice(samples, shard_size):
                tar.write(sample)
                ends.append(tar.tarstream.offset)
                digests.append(digest)
        sync(path)
        write_index(path, ends, digests, captioned[start : start + shard_size], labelled[start : start + shard_size])
        own = captioned[start : start + shard_size]
        entries.append(
            {"file": path.name, "bytes": path.stat().st_size, "images": len(own), "captioned": int(own.sum())}
        )
    next(samples, None)  # Ends the progress bar.
    return entries


def _samples(records: Records, max_bad_share: float, short_side: int | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each sample after the digest of its image."""
    missing, has_ids = 0, len(records.ids()[0]) > 0
    files = in_threads(partial(_file, short_side=short_side), map(records.image, range(len(records))), ahead=64)
    for row, ((image, captions, labels), (suffix, content)) in enumerate(zip(records, files, strict=True)):
        missing += not content
        if missing > max_bad_share * len(records):
            raise InputError(
                f"More than data.max_bad_share ({max_bad_share}) of the images of {records.source} are missing. "
                "Check data.images."
            )
        about = {OWN_MARK: FORMAT_VERSION, "name": image.name, "captions": captions, "labels": labels}
        about |= {"ids": [f"{records.groups[row]:x}"]} if has_ids and records.groups[row] else {}
        about |= {"fields": fields} if (fields := records.fields(row)) else {}
        # The .txt is for other programs, such as open_clip, which take one caption.
        text = {"txt": captions[0].encode(errors="replace")} if captions else {}
        yield digest_of(content), {"__key__": f"{row:09d}", suffix: content, "json": json.dumps(about).encode(), **text}


def _file(image: StoredImage, short_side: int | None) -> tuple[str, bytes]:
    """The suffix and the bytes to store. An image that is small enough, or cannot be decoded, keeps its own."""
    content = _content(image)
    with suppress(BadImage):
        if short_side and min((pixels := decode(HeldImage(image.name, "", content))).size) > short_side:
            width, height = (round(side * short_side / min(pixels.size)) for side in pixels.size)
            if max(width, height) <= _LONGEST_JPEG:
                resized = pixels.resize((width, height), Image.Resampling.BICUBIC)
                resized.save(file := io.BytesIO(), "JPEG", quality=90, comment=b"")
                return "jpg", file.getvalue()
    return image.name.rpartition(".")[2].lower() if is_image_name(image.name) else "jpg", content


def _content(image: StoredImage) -> bytes:
    try:
        return image.read()
    except (OSError, ValueError):
        # Leaving the sample out would lose its captions, and change every batch.
        log.warning(f"The image {image} cannot be read. It is packed as an empty file, which training skips.")
        return b""
