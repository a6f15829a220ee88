"""Folds and samples, which keep an example from judging itself and the work from growing with the square."""

from collections.abc import Iterator

import numpy as np

from vtssl.seeds import stable_hash

FOLDS = 5
# Not a usual seed, with which the data itself may have been ordered.
SEED = stable_hash("audit")
_MOST_FOR_AXES = 10_000
_SCORES_AT_ONCE = 2**21


def folds_of(groups: np.ndarray) -> np.ndarray:
    """A fold for each example. A group is in one, since the same mistake is often made for all of it."""
    distinct, group = np.unique(groups, return_inverse=True)
    return (np.random.default_rng(SEED).permutation(len(distinct)) % FOLDS)[group]


def some(rows: np.ndarray, most: int) -> np.ndarray:
    """No more than `most` of the rows, in a random order that is the same each time."""
    return np.random.default_rng(SEED).permutation(rows)[:most]


def blocks(rows: int, columns: int) -> Iterator[slice]:
    """Parts of the rows whose scores against all the columns take little memory."""
    size = max(1, _SCORES_AT_ONCE // max(1, columns))
    return (slice(start, start + size) for start in range(0, rows, size))


def principal_components(z: np.ndarray, most: int) -> np.ndarray:
    """The rows along their `most` widest directions. It sees one side alone, and so nothing of what goes with what."""
    sample = z[some(np.arange(len(z)), _MOST_FOR_AXES)].astype(np.float32)
    sample = sample - (mean := sample.mean(axis=0))
    axes = np.linalg.eigh(sample.T @ sample)[1][:, ::-1][:, :most].copy()
    found = np.empty((len(z), axes.shape[1]), np.float32)
    for block in blocks(*z.shape):
        found[block] = (z[block] - mean) @ axes
    return found


def unit(z: np.ndarray) -> np.ndarray:
    return z / np.linalg.norm(z, axis=-1, keepdims=True).clip(1e-12)
