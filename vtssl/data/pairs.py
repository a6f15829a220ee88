"""How a record becomes an input X and its signal S. `data.pairs` picks a line of PAIRS."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from vtssl.data.augment import Augmentation
from vtssl.data.batches import Batch, Inputs, Pair
from vtssl.data.feature_cache import FeatureCache
from vtssl.data.records import Record, Records
from vtssl.data.sampler import ClassSampler, Draw, IndexSampler
from vtssl.data.squares import Squares
from vtssl.data.views import DRAWS, Sources
from vtssl.errors import InputError
from vtssl.seeds import stable_hash

Warn = Callable[[str], None]


class CaptionPairs:
    """X is an image and S one of its captions. Successive epochs take its captions in turn."""

    _NAMES_A_SIDE = re.compile(r"\b(left|right)", re.IGNORECASE)

    def __init__(
        self,
        augment: Augmentation,
        tokenize: Callable[[Sequence[str]], Inputs],
        seed: int,
        caches: Mapping[str, FeatureCache] | None = None,
    ) -> None:
        """`caches` has one for each modality whose features never change."""
        self._images, self._texts = map((caches or {}).get, ("image", "text"))
        self._augment = augment
        self._tokenize = tokenize
        self._seed = seed

    def make(self, draw: Draw) -> Pair:
        image, captions, epoch = draw.image, draw.captions, draw.epoch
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


class ViewPairs:
    """X and S are views of one image, or with `two_images` of two of a class."""

    def __init__(self, squares: Squares, two_images: bool) -> None:
        self._squares = squares
        self._two_images = two_images

    def make(self, draw: Draw) -> Pair:
        x = self._squares(draw.image)
        s = self._squares(draw.other) if self._two_images and draw.other else x
        return Pair((x, torch.rand(DRAWS)), (s, torch.rand(DRAWS)), (stable_hash(draw.label or draw.image),))

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        *sides, keys = zip(*pairs, strict=True)
        x, s = (Sources(*map(torch.stack, zip(*side, strict=True))) for side in sides)
        return Batch(x, s, torch.tensor(keys))


def _captioned(records: Records, warn: Warn) -> Records:
    if not len(records.captions) and records.label_counts().any():
        warn(f"{records.source} has no captions, so its labels serve as captions.")
        named = (Record(image, [label.replace("_", " ") for label in labels]) for image, _, labels in records)
        records = Records(records.source, named)
    usable = records.select(records.caption_counts() > 0)
    if len(usable) < len(records):
        warn(f"{len(records) - len(usable)} images of {records.source} lack a caption and are left out.")
    return usable


def _of_one_class(records: Records, warn: Warn) -> Records:
    if records.multi_label or not records.label_counts().any():
        raise InputError(
            f"data.pairs needs one label for each image, which {records.source} does not have. "
            "Sort the images into a folder for each class, or set --data.pairs two_views."
        )
    usable = records.select(records.label_counts() > 0)
    if len(usable) < len(records):
        warn(f"{len(records) - len(usable)} images of {records.source} lack a label and are left out.")
    return usable


class Kind(NamedTuple):
    modalities: tuple[str, str]
    usable: Callable[[Records, Warn], Records]
    """The records that can make a pair."""
    sampler: type[IndexSampler] = IndexSampler
    two_images: bool = False


PAIRS = {
    "caption": Kind(("image", "text"), _captioned),
    "two_views": Kind(("image", "image"), lambda records, warn: records),
    "same_class": Kind(("image", "image"), _of_one_class, ClassSampler, two_images=True),
    "same_drawing": Kind(("image", "image"), _of_one_class, ClassSampler),
}
