"""Which image goes with which text, where copies of an image are one image, and texts with the same tokens one text."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vtssl.data.records import Records
from vtssl.network.towers.tokenizer import Tokenizer, token_keys
from vtssl.threads import batched


class Pairing(NamedTuple):
    rows: list[int]
    """The record of each distinct image that has a caption."""
    texts: list[str]
    pairs: Tensor
    """(captions, 2): the image and the text of each caption as it is listed."""

    @classmethod
    def of(cls, records: Records, tokenize: Tokenizer) -> Self:
        spellings = list(dict.fromkeys(records.captions))
        keys = (key for texts in batched(spellings, 1024) for key in token_keys(tokenize(texts)))
        found: dict[int, tuple[int, str]] = {}
        number = {text: found.setdefault(key, (len(found), text))[0] for text, key in zip(spellings, keys, strict=True)}
        rows, image_of = np.unique(records.first_copies().repeat(records.caption_counts()), return_inverse=True)
        text_of = np.fromiter(map(number.get, records.captions), np.int64, len(image_of))
        pairs = torch.from_numpy(np.stack([image_of, text_of], axis=1))
        return cls(rows.tolist(), [text for _, text in found.values()], pairs)
