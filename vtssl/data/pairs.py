"""How a record becomes an input X and its signal S. `data.pairs` picks a line of PAIRS."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vtssl.data.augment import Augmentation
from vtssl.data.feature_cache import Entry, FeatureCache
from vtssl.data.records import Record, Records
from vtssl.data.sampler import Draw
from vtssl.seeds import stable_hash

# Pixels or named tensors of tokens, with rows first; or a cache's entries, which become features before the step.
Inputs = Tensor | dict[str, Tensor] | list[Entry]


class Pair(NamedTuple):
    x: Any
    s: Any
    keys: tuple[int, ...]


class Batch(NamedTuple):
    """Pairs that agree in any column of `keys` are not each other's negatives."""

    x: Inputs
    s: Inputs
    keys: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        def apply(part: Any) -> Any:
            return {name: change(rows) for name, rows in part.items()} if isinstance(part, dict) else change(part)

        return Batch(*map(apply, self))

    def chunk(self, index: int, count: int) -> "Batch":
        rows = len(self.keys)
        return self.map(lambda tensor: tensor[rows * index // count : rows * (index + 1) // count])


class CaptionPairs:
    """X is an image and S one of its captions. Successive epochs take its captions in turn."""

    modalities = ("image", "text")

    _NAMES_A_SIDE = re.compile(r"\b(left|right)", re.IGNORECASE)

    def __init__(
        self,
        augment: Augmentation,
        tokenize: Callable[[Sequence[str]], Inputs],
        seed: int,
        caches: Mapping[str, FeatureCache] | None = None,
    ) -> None:
        """`caches` has one for each modality whose features never change."""
        self._images, self._texts = map((caches or {}).get, self.modalities)
        self._augment = augment
        self._tokenize = tokenize
        self._seed = seed

    @staticmethod
    def usable(records: Records, warn: Callable[[str], None]) -> Records:
        """The records that can make a pair."""
        if not len(records.captions) and records.label_counts().any():
            warn(f"{records.source} has no captions, so its labels serve as captions.")
            named = (Record(image, [label.replace("_", " ") for label in labels]) for image, _, labels in records)
            records = Records(records.source, named)
        usable = records.select(records.caption_counts() > 0)
        if len(usable) < len(records):
            warn(f"{len(records) - len(usable)} images of {records.source} lack a caption and are left out.")
        return usable

    def make(self, draw: Draw) -> Pair:
        image, captions, epoch = draw
        caption = captions[(stable_hash(self._seed, "caption", image.name) + epoch) % len(captions)]
        may_flip = not self._NAMES_A_SIDE.search(caption)
        x = self._images.image(image, self._augment.resize) if self._images else self._augment(image, may_flip)
        # Names can repeat across shards, so an image is known by its name and its captions.
        keys = (stable_hash(image.name, *captions), stable_hash(*caption.casefold().split()))
        return Pair(x, self._texts.text(caption) if self._texts else caption, keys)

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        x, s, keys = map(list, zip(*pairs, strict=True))
        # Stacked in the layout that they were decoded in, which is the tower's.
        images = x if self._images else torch.stack([pixels.permute(1, 2, 0) for pixels in x]).permute(0, 3, 1, 2)
        return Batch(images, s if self._texts else self._tokenize(s), torch.tensor(keys))


PAIRS = {"caption": CaptionPairs}
