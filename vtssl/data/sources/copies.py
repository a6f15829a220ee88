"""Which records are copies of each other: they have the same bytes or text, or are one picture saved twice."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vtssl.data.images.decoding import BadImage, StoredImage
from vtssl.data.images.twins import are_twins, lookalikes
from vtssl.data.records import Records
from vtssl.data.sources.memo import remembered

# Raise it when `are_twins` changes.
_TWINS_VERSION = 1
# An image is compared with its lookalikes, nearest first, until so many have turned out to be other pictures.
_MOST_MISSES = 3


def pictures_of(records: Records) -> np.ndarray:
    """For each record, the lowest digest among its copies."""
    digests, rows, own = np.unique(records.digests, return_index=True, return_inverse=True)
    sketches = records.sketches[rows]
    groups = _joined(lookalikes(sketches, sketches), digests, lambda place: records.image(rows[place]))
    return digests[np.unique(groups, return_index=True)[1]][groups][own]


def shared(first: Records, second: Records) -> tuple[np.ndarray, np.ndarray]:
    """For each of the two, a mask of the records that have a copy in the other. It is faster if `first` is smaller."""
    both, start = (first, second), np.array([0, len(first)])
    matched = [np.isin(one.digests, other.digests) & (one.digests != 0) for one, other in (both, both[::-1])]
    if first.sketches.size and second.sketches.size:
        digests = np.concatenate([first.digests, second.digests])

        def image(place: int) -> StoredImage:
            return first.image(place) if place < len(first) else second.image(place - len(first))

        groups = _joined(lookalikes(first.sketches, second.sketches) + start, digests, image)
        is_linked = np.split(np.bincount(groups)[groups] > 1, start[1:])
        matched = [same | linked for same, linked in zip(matched, is_linked, strict=True)]
    return first.with_copies(matched[0]), second.with_copies(matched[1])


def _joined(pairs: np.ndarray, digests: np.ndarray, image: Callable[[int], StoredImage]) -> np.ndarray:
    """A group for each image, in which those of the `pairs` are joined that are twins."""

    def key(pair: list[int]) -> object:
        return _TWINS_VERSION, *sorted(digests[pair].tolist())

    def compare(pair: list[int]) -> bytes:
        try:
            return bytes([int(digests[pair[0]] == digests[pair[1]] or are_twins(*map(image, pair)))])
        except BadImage:
            return b""

    count, twins = len(digests), pairs[:0]
    groups, misses = np.arange(count), np.zeros(count, dtype=np.int64)
    while len(pairs := pairs[(groups[pairs[:, 0]] != groups[pairs[:, 1]]) & (misses[pairs[:, 0]] < _MOST_MISSES)]):
        nearest = np.unique(pairs[:, 0], return_index=True)[1]
        distinct, own = np.unique(np.sort(pairs[nearest], axis=1), axis=0, return_inverse=True)
        verdicts = np.array([found == b"\1" for found in remembered(distinct.tolist(), key, compare, "Comparing")])
        misses[pairs[nearest, 0]] += ~verdicts[own.ravel()]
        twins, pairs = np.concatenate([twins, distinct[verdicts]]), np.delete(pairs, nearest, axis=0)
        groups = connected_components(coo_array((np.ones(len(twins)), twins.T), (count, count)), directed=False)[1]
    return groups
