"""The examples that two splits share."""

import os
import unicodedata

import numpy as np

from vtssl.data.records import Records
from vtssl.data.sources.copies import digests_of
from vtssl.seeds import stable_hash


def overlap(scored: Records, name: str, other: Records, other_name: str, of_images: bool) -> str | None:
    """A warning, if some records of `scored` are in `other` too. The names are those of the splits."""
    own, others = (_image_keys(records) if of_images else _text_keys(records) for records in (scored, other))
    both = np.flatnonzero(np.isin(own, others) & (own != 0))
    if not len(both):
        return None
    unit, example = ("images", scored.names[both[0]]) if of_images else ("texts", repr(scored.text(both[0])[:60]))
    return (
        f"{len(both)} {name} {unit}, such as {example}, are {other_name} {unit} too. "
        "Results on them will look better than they are."
    )


def _image_keys(records: Records) -> np.ndarray:
    return records.digests if records.digests.any() else digests_of(records)


def _text_keys(records: Records) -> np.ndarray:
    def key(row: int) -> int:
        image, captions, _ = records[row]
        if image.size >= 0:  # Names repeat across shards.
            return stable_hash(image.name, image.size, *captions)
        return stable_hash(unicodedata.normalize("NFC", os.path.realpath(str(image))))

    return np.fromiter(map(key, range(len(records))), np.int64, len(records))
