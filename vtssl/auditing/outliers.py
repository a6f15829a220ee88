"""Images that are unlike all the others, such as a placeholder, a logo or a photograph from another set."""

import numpy as np

from vtssl.auditing.samples import blocks, some

# Not the nearest alone, since strays often come in twos.
_NEIGHBOUR = 3
_FEWEST_GROUPS = 20
_REFERENCES, _CANDIDATES = 2048, 1000
# Tukey's fence for values that are far out, in interquartile ranges.
_FENCE = 3


def outliers(images: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The rows whose neighbours in other groups are far further off than is usual, the furthest first."""
    firsts, rows = np.unique(groups, return_index=True)[1], np.arange(len(images))
    if len(firsts) < _FEWEST_GROUPS:
        return rows[:0]

    def distances(of: np.ndarray, to: np.ndarray) -> np.ndarray:
        found, others = np.empty(len(of)), images[to].astype(np.float32).T
        for block in blocks(len(of), len(to)):
            cosines = np.where(groups[of[block], None] == groups[to], -1, images[of[block]] @ others)
            found[block] = 1 - np.partition(cosines, -_NEIGHBOUR, axis=1)[:, -_NEIGHBOUR]
        return found

    # A sample of the others picks the candidates, and only those are compared with all.
    candidates = (-distances(rows, some(firsts, _REFERENCES))).argsort(kind="stable")[:_CANDIDATES]
    low, high = np.percentile(distances(some(rows, _CANDIDATES), firsts), [25, 75])
    far = distances(candidates, firsts)
    order = (-far).argsort(kind="stable")
    return candidates[order][far[order] > max(high + _FENCE * (high - low), 1e-3)]
