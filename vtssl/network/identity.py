"""The identity of a model's weights, which results, probes, indexes and model cards carry."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from vtssl.network.model import Model

# A prime, so that the rows of the checksum do not line up with those of a weight matrix.
_WORDS_IN_A_ROW = 1021
_SAMPLE = "Two Dogs, a café and 3 red buses."


def weights_identity(model: Model) -> str:
    """Changes with any weight and with the preprocessing, but not with the device or the libraries' versions."""
    about: list[object] = []
    if image := model.image_tower:
        about += [tuple(image.resize), image.description["mean"], image.description["std"], image.pooling]
    if text := model.text_tower:
        tokens = text.tokenizer([_SAMPLE])["input_ids"].tolist()
        about += [tokens, text.tokenizer.max_length, getattr(text, "pooling", "")]
    digest = hashlib.sha256(ascii(about).encode())
    for name, weights in sorted(model.state_dict().items()):
        digest.update(f"{name} {tuple(weights.shape)}".encode())
        for sums in checksums(weights.float() if weights.is_floating_point() else weights):
            digest.update(sums)
    return digest.hexdigest()[:32]


def checksums(weights: Tensor) -> Iterable[bytes]:
    """Lays the bytes out as a table of integers, and sums each row and column. What does not fill a row is kept whole.

    It reads every bit at the speed of memory, several times faster than a hash. Integer sums lose nothing to rounding,
    and weights that move change the sums of their row or their column.
    """
    content = weights.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    whole = len(content) - len(content) % (8 * _WORDS_IN_A_ROW)
    table = content[:whole].view(np.uint64).reshape(-1, _WORDS_IN_A_ROW)
    sums = [table.sum(axis=0), table.sum(axis=1)] if whole else []
    return [part.tobytes() for part in (*sums, content[whole:])]
