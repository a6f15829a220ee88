"""Parts of a split, for when there is no time for all of it. A smaller part lies within a larger one."""

import numpy as np

from vtssl.data.records import Records
from vtssl.seeds import stable_hash

# Beyond so many images, the number of their distinct captions is extrapolated.
_MOST_TO_COUNT = 20_000


def portion(
    records: Records, images: int | None, captions: int | None = None, by_class: bool = False, after: int = 0
) -> Records:
    """So many of the images, without the first `after`, and so many captions of each. `by_class` they take turns."""
    if images is not None and (after or images < len(records)):
        places = _places(records, by_class)
        records = records.select((after <= places) & (places < images))
    if captions is None or (counts := records.caption_counts()).max() <= captions:
        return records
    # Not the first ones, since a manifest's columns of captions may differ in kind.
    turns = (_hashes(records) % counts).repeat(counts)
    return records.with_captions((np.arange(counts.sum()) + turns) % counts.repeat(counts) < captions)


def distinct_captions(records: Records, captions: int | None) -> np.ndarray:
    """For each number of images from 0, how many different captions their portion has."""
    counted = portion(records, _MOST_TO_COUNT, captions)
    seen, counts = set[str](), [0]
    for row in _places(counted).argsort().tolist():
        seen.update(counted[row].captions)
        counts.append(len(seen))
    beyond = np.arange(len(counts), len(records) + 1) * counts[-1] // max(1, len(counted))
    return np.concatenate([counts, beyond])


def _places(records: Records, by_class: bool = False) -> np.ndarray:
    order = _hashes(records).argsort(kind="stable")
    if by_class:
        classes, (rows, own) = np.zeros(len(records), np.int64), records.label_pairs()
        classes[rows] = own
        order = order[classes[order].argsort(kind="stable")]
        turns = np.arange(len(order)) - classes[order].searchsorted(classes[order])
        order = order[turns.argsort(kind="stable")]
    return order.argsort()


def _hashes(records: Records) -> np.ndarray:
    return np.fromiter((stable_hash("recall", name) for name in records.names), np.int64, len(records))
