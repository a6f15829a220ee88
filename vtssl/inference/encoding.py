"""The features of a gallery's images, a batch at a time, without those that cannot be read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vtssl.console import track
from vtssl.data.images.decoding import BadImage
from vtssl.errors import InputError
from vtssl.evaluation.features import encode_readable
from vtssl.inference.gallery import Gallery
from vtssl.threads import batched
from vtssl.network.towers.base import AT_ONCE

if TYPE_CHECKING:
    from vtssl.network.model import Model


def encode_rows(model: Model, gallery: Gallery, rows: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
    """Yields some of `rows` with their features Z_X. Unreadable images are named in a warning."""
    encoded = zip(rows, encode_readable(model, (gallery.images[row] for row in rows)), strict=True)
    for batch in batched(track(encoded, "Encoding images", len(rows), show=len(rows) > 1), AT_ONCE["image"]):
        readable = {}
        for row, z in batch:
            if isinstance(z, BadImage):
                gallery.warn_unreadable(row, z)
            else:
                readable[row] = z
        if readable:
            yield list(readable), finite(torch.stack(list(readable.values())))


def finite(z: Tensor) -> Tensor:
    if not z.isfinite().all():
        raise InputError("The model's features are not finite. Train it again, with a lower train.lr.")
    return z
