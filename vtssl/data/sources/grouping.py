"""Which records are a group, such as the photographs of one product, so that one of them gives the others away."""

import numpy as np

from vtssl.data.records import Records, as_captions, first_rows
from vtssl.seeds import stable_hash

# More pictures than this with one caption are a class, and a picture in more products than this is a size chart.
A_FEW = 10


def find_groups(records: Records, by_captions: bool) -> None:
    """Sets `groups` from the records' ids. If there are none, and `by_captions`, a few with equal captions are one."""
    from scipy.sparse import coo_array, csgraph  # A search of a folder should not wait for it.

    pictures, (ids, rows) = records.first_copies(), records.ids()
    if len(ids):
        records.keep_ids(_are_particular(ids, pictures[rows]))
        ids, rows = records.ids()
    elif by_captions:
        ids, rows = _shared_captions(records, pictures)
    count, nodes = len(records), np.unique(ids, return_inverse=True)[1]
    links = coo_array((np.ones(len(ids)), (pictures[rows], count + nodes)), (count + len(ids),) * 2)
    group = csgraph.connected_components(links, directed=False)[1][pictures]
    # The highest, since an image that cannot be read has 0.
    digests = np.zeros(count + len(ids), np.int64)
    np.maximum.at(digests, group, records.pictures)
    records.groups = digests[group]


def _are_particular(ids: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """A mask of the links between pictures and ids. One that many products show stays with just one of them.

    A placeholder or a size chart would otherwise make the whole catalogue one group.
    """
    distinct, own = np.unique(ids, return_inverse=True)
    links = np.unique(np.stack([own, pictures], axis=1), axis=0)
    # The sizes of a shirt may each have an id and the same pictures, and count once.
    marks, contents = np.random.default_rng(0).integers(2**62, size=pictures.max() + 1), np.zeros_like(distinct)
    np.add.at(contents, links[:, 0], marks[links[:, 1]])
    products = np.unique(np.stack([pictures, contents[own]], axis=1), axis=0)[:, 0]
    lowest = np.full(len(marks), ids.max())
    np.minimum.at(lowest, pictures, ids)
    return (np.bincount(products)[pictures] <= A_FEW) | (ids == lowest[pictures])


def _shared_captions(records: Records, pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An id for the captions of each record that shares them with only a few other pictures, and its row."""

    def key(row: int) -> int:
        _, captions, labels = records[row]
        are_class_names = {*map(str.casefold, captions)} <= {*map(str.casefold, as_captions(labels))}
        return 0 if are_class_names else stable_hash(*sorted(set(captions)))

    alike = first_rows(np.fromiter(map(key, range(len(records))), np.int64, len(records)))
    sizes = np.bincount(np.unique(np.stack([alike, pictures], axis=1), axis=0)[:, 0])[alike]
    # Where most captions name a class, so do the rare ones.
    rows = np.flatnonzero((sizes > 1) & (sizes <= A_FEW) & (np.mean(sizes > A_FEW) <= 0.5))
    return alike[rows], rows
