"""The resized images that views are cropped from. Those of a small data set are decoded only once."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vtssl.console import track
from vtssl.data.images.decoding import BadImage, HeldImage, MinimumSize, StoredImage
from vtssl.data.records import Records
from vtssl.data.sources.scratch import ImageStore
from vtssl.network.towers.resize import Resize
from vtssl.tasks.augmentation.transform import Transform, transformed

MOST_BYTES = 2**30


class ResizedImageCache:
    """Decodes and resizes images. With a user's `transform` every call differs, so nothing is kept."""

    def __init__(self, resize: Resize, reduced_decoding: bool, transform: Transform | None = None) -> None:
        self.transform = transform
        self._resize = resize
        self._minimum = MinimumSize(resize.size**2, resize.size) if reduced_decoding else None
        self._rows: dict[StoredImage | HeldImage, int] = {}
        self._held = np.empty(0, np.uint8)
        self._file: str | None = None

    def hold(self, records: Records, show: bool) -> None:
        """Keeps every image in memory, if they fit in MOST_BYTES. Workers that start afterwards share them."""
        side = self._resize.size
        if len(records) * 3 * side**2 > MOST_BYTES or self.transform:
            return
        self._held = np.empty((len(records), 3, side, side), np.uint8)
        for row in track(range(len(records)), "Reading images", len(records), show=show):
            with suppress(BadImage):  # It is named when a batch needs it.
                self._held[row] = self(records.image(row)).numpy()
                self._rows[records.image(row)] = row

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are spawned, not forked, map the held images from one file instead of each getting a copy."""
        if self._rows and self._file is None:
            self._file = ImageStore("resized").write(self._held.data)
        return vars(self) | {"_held": self._held.shape}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._held = np.memmap(self._file, np.uint8, "c", shape=state["_held"]) if self._file else np.empty(0, np.uint8)

    def __call__(self, image: StoredImage | HeldImage) -> Tensor:
        if (row := self._rows.get(image)) is not None:
            return torch.from_numpy(self._held[row])
        return self._resize(transformed(image, self.transform, self._minimum))
