"""Which records of a training set become its validation set. Neither the seed nor the order of the rows matters."""

import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np

from vtssl.data.records import Records
from vtssl.data.sources.listing import Request
from vtssl.seeds import stable_hash

DEFAULT_SHARE, MOST_BY_DEFAULT = 0.1, 5000
_NFC = partial(unicodedata.normalize, "NFC")


def held_out(
    records: Records,
    data: Request,
    groups: np.ndarray,
    barred: np.ndarray | None = None,
    spelling: Callable[[str], str] = _NFC,
) -> np.ndarray:
    """A mask of the records whose names have the lowest hashes, among those that are not `barred`.

    `groups` has the first record of each one's group. Those stay together, and so may the members of a class.
    """
    share, by_class = data.val_share, data.hold_out == "classes"
    count = min(int(DEFAULT_SHARE * len(records)), MOST_BY_DEFAULT) if share is None else int(share * len(records))
    is_free = np.ones(len(records), dtype=bool) if barred is None else ~barred
    names = (min(record.labels, default=record.image.name) for record in records) if by_class else iter(records.names)
    hashes = np.fromiter((stable_hash("held out", spelling(name)) for name in names), np.int64, len(records))
    if by_class or not (data.needs.images or len(records.ids()[0])):
        return np.isin(hashes, np.sort(hashes[is_free])[:count]) & is_free
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # Not the lowest hash of each group, which would hold out the large groups first.
    joint = np.zeros(len(sizes), dtype=np.int64)
    np.add.at(joint, group, hashes)
    order = (joint & np.iinfo(np.int64).max).argsort(kind="stable")
    order = order[(sizes[order] <= max(count, sizes.min())) & ~np.isin(order, group[~is_free])]
    taken = max(1, int((sizes[order].cumsum() <= count).sum())) if count and len(sizes) > 1 else 0
    return np.isin(group, order[:taken])
