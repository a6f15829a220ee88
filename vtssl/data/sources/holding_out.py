"""Which records of a training set become its validation set. Neither the seed nor the order of the rows matters."""

import unicodedata

import numpy as np

from vtssl.data.records import Records
from vtssl.data.sources.listing import Request
from vtssl.seeds import stable_hash

DEFAULT_SHARE, MOST_BY_DEFAULT = 0.1, 5000


def held_out(records: Records, data: Request) -> np.ndarray:
    """A mask of the records whose names have the lowest hashes. Copies, and the members of a class, stay together."""
    share, by_class = data.val_share, data.hold_out == "classes"
    count = min(int(DEFAULT_SHARE * len(records)), MOST_BY_DEFAULT) if share is None else int(share * len(records))
    names = (min(record.labels, default=record.image.name) for record in records) if by_class else iter(records.names)
    if data.version > 1:
        names = (unicodedata.normalize("NFC", name) for name in names)
    hashes = np.fromiter((stable_hash("held out", name) for name in names), np.int64, len(records))
    if by_class or not data.needs.images:
        return np.isin(hashes, np.sort(hashes)[:count])
    _, group, sizes = np.unique(records.first_copies(), return_inverse=True, return_counts=True)
    # Not the lowest hash of each group, which would hold out the images with many copies first.
    joint = np.zeros(len(sizes), dtype=np.int64)
    np.add.at(joint, group, hashes)
    order = (joint & np.iinfo(np.int64).max).argsort(kind="stable")
    order = order[sizes[order] <= max(count, sizes.min())]
    taken = max(1, int((sizes[order].cumsum() <= count).sum())) if count and len(sizes) > 1 else 0
    return np.isin(group, order[:taken])
