"""Records as webdataset tars. The bytes of an image are kept as they are."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from webdataset import TarWriter

from vtssl.console import log, track
from vtssl.data.images.decoding import StoredImage, is_image_name
from vtssl.data.records import Records
from vtssl.data.sources.shards.samples import OWN_MARK
from vtssl.errors import InputError
from vtssl.files import FORMAT_VERSION, sync


def pack(records: Records, folder: Path, split: str, shard_size: int, max_bad_share: float) -> list[dict[str, Any]]:
    """Writes <split>-000000.tar and so on, and returns their entries for shards.json."""
    samples = track(_samples(records, max_bad_share), f"Packing {split}", len(records))
    captioned = records.caption_counts() > 0
    entries = []
    for number, start in enumerate(range(0, len(records), shard_size)):
        path = folder / f"{split}-{number:06d}.tar"
        # An open file, since webdataset would take a name for a URL.
        with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
            for sample in itertools.islice(samples, shard_size):
                tar.write(sample)
        sync(path)
        own = captioned[start : start + shard_size]
        entries.append(
            {"file": path.name, "bytes": path.stat().st_size, "images": len(own), "captioned": int(own.sum())}
        )
    next(samples, None)  # Ends the progress bar.
    return entries


def _samples(records: Records, max_bad_share: float) -> Iterator[dict[str, Any]]:
    missing = 0
    for row, (image, captions, labels) in enumerate(records):
        content = _content(image)
        missing += not content
        if missing > max_bad_share * len(records):
            raise InputError(
                f"More than data.max_bad_share ({max_bad_share}) of the images of {records.source} are missing. "
                "Check data.images."
            )
        about = {OWN_MARK: FORMAT_VERSION, "name": image.name, "captions": captions, "labels": labels}
        suffix = image.name.rpartition(".")[2].lower() if is_image_name(image.name) else "jpg"
        # The .txt is for other programs, such as open_clip, which take one caption.
        text = {"txt": captions[0].encode(errors="replace")} if captions else {}
        yield {"__key__": f"{row:09d}", suffix: content, "json": json.dumps(about).encode(), **text}


def _content(image: StoredImage) -> bytes:
    try:
        return image.read()
    except (OSError, ValueError):
        # Leaving the sample out would lose its captions, and change every batch.
        log.warning(f"The image {image} cannot be read. It is packed as an empty file, which training skips.")
        return b""
