"""The space in which pairs are judged: the model's own, joined with one that is fitted to other pairs of the data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vtssl.auditing.samples import folds_of, principal_components, some, unit

_WIDTH, _RIDGE = 256, 0.4
_FEWEST_TO_FIT, _MOST_TO_FIT, _MOST_TO_WEIGH = 50, 20_000, 1000


class Pairs(NamedTuple):
    """The embeddings of the distinct images and texts, the two rows of each pair, and the group of each image."""

    images: np.ndarray
    texts: np.ndarray
    image_of: np.ndarray
    text_of: np.ndarray
    groups: np.ndarray


class Space(NamedTuple):
    """From the rows of images and of texts to vectors of unit length."""

    images: Callable[[np.ndarray], np.ndarray]
    texts: Callable[[np.ndarray], np.ndarray]


class Spaces:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._x, self._s = (principal_components(side, _WIDTH) for side in (pairs.images, pairs.texts))
        # Each side of a CLIP lies in a narrow cone of its own, and the direction of that says nothing.
        x_mean, s_mean = (side.mean(axis=0, dtype=np.float32) for side in (pairs.images, pairs.texts))
        self._own = Space(lambda rows: unit(pairs.images[rows] - x_mean), lambda rows: unit(pairs.texts[rows] - s_mean))

    def fitted_to(self, rows: np.ndarray) -> Space:
        """Each of the two counts by how well it tells a held-out fifth of these pairs from random ones.

        So the model's own space counts for nothing if its towers were never aligned.
        """
        pairs, own = self._pairs, self._own
        is_held_out = folds_of(pairs.groups[pairs.image_of[rows]]) == 0
        if np.sum(~is_held_out) < _FEWEST_TO_FIT:
            return own
        held_out = some(rows[is_held_out], _MOST_TO_WEIGH)
        weights = np.array([self._weight(space, held_out) for space in (own, self._canonical(rows[~is_held_out]))])
        if not weights.any():
            return own
        first, second = np.sqrt(weights / weights.sum()).tolist()
        fitted = self._canonical(rows)
        return Space(
            lambda images: np.hstack([first * own.images(images), second * fitted.images(images)]),
            lambda texts: np.hstack([first * own.texts(texts), second * fitted.texts(texts)]),
        )

    def _weight(self, space: Space, rows: np.ndarray) -> float:
        cosines = space.images(self._pairs.image_of[rows]) @ space.texts(self._pairs.text_of[rows]).T
        spread = max(float(cosines.std()), 1e-3)
        return max(0.0, float(np.median(cosines.diagonal()) - np.median(cosines)) / spread) ** 2 / spread

    def _canonical(self, rows: np.ndarray) -> Space:
        """Canonical correlation analysis, as for fitted heads. Each direction is scaled by its correlation."""
        rows = some(rows, _MOST_TO_FIT)
        x, s = self._x[self._pairs.image_of[rows]], self._s[self._pairs.text_of[rows]]
        x_mean, s_mean = x.mean(axis=0), s.mean(axis=0)
        x_white, s_white = _whitening(x := x - x_mean), _whitening(s := s - s_mean)
        left, correlations, right = np.linalg.svd(x_white.T @ (x.T @ s / len(x)) @ s_white, full_matrices=False)
        x_head, s_head = x_white @ left * correlations, s_white @ right.T * correlations
        return Space(
            lambda images: unit((self._x[images] - x_mean) @ x_head),
            lambda texts: unit((self._s[texts] - s_mean) @ s_head),
        )


def _whitening(centred: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return axes / np.sqrt(variances.clip(0) + _RIDGE * max(variances.mean(), 1e-12))
