"""Keeps a run from resuming on other images that have the names of its own."""

import numpy as np
import torch
from torch import Tensor

from vtssl.data.records import Records, Warn
from vtssl.data.sources.earlier_splits import sampled_digests
from vtssl.errors import InputError


class SameImages:
    """A checkpoint holds the digest of each training image. Names and captions are checked before it is opened."""

    def __init__(self, records: Records | None) -> None:
        self._records = records
        self._digests = self._before = records.digests if records else np.zeros(0, dtype=np.int64)

    def state_dict(self) -> dict[str, Tensor]:
        # An image that is missing for a while keeps its digest.
        digests = np.where(self._digests == 0, self._before, self._digests)
        return {"contents": torch.from_numpy(digests)} if digests.any() else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if "contents" in state:
            self._before = state["contents"].numpy()
        elif self._records:  # Format 2 stored digests of a few pieces of each file.
            stored = state["digests"].numpy()
            self._before = np.where(stored == sampled_digests(self._records), self._digests, stored)

    def check(self, had_bad_images: bool, warn: Warn) -> None:
        """A run that met unreadable images was told to have them mended, so it is only warned."""
        changed = np.flatnonzero((self._before != self._digests) & (self._before != 0) & (self._digests != 0))
        if self._records is None or not len(changed):
            return
        what = f"{len(changed)} images of the training data, such as {self._records.image(changed[0])}, have changed"
        if not had_bad_images:
            raise InputError(f"{what} since the run's checkpoint. Restore them, or choose another --out.")
        warn(f"{what}. Training goes on, since some were unreadable before.")
