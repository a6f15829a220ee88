"""Held-out pairs as Z_X beside a code of S that training cannot change."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.data.records import Records
from vtssl.evaluation.features import Features, finite_tensor, image_features, readable
from vtssl.evaluation.words import words_of
from vtssl.inference.embedder import Encoder
from vtssl.network.cached import CachedTower
from vtssl.network.model import Model
from vtssl.network.towers.base import AT_ONCE
from vtssl.runtime.distributed import Processes
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.tasks.augmentation.resized import ResizedImageCache
from vtssl.tasks.augmentation.views import DRAWS, ViewAugmentation, ViewInputs
from vtssl.tasks.base import task_of

_WORDS = 500
_PIXEL_VALUES = 256


def encode_pairs(
    model: Model, config: Config, records: Records, processes: Processes, cached: CachedTower | None = None
) -> tuple[Features, Tensor]:
    """Encodes one fixed pair for each image. A second pair would let a critic recognise the image."""
    if config.task.sides[1] == "text":
        features = image_features(model, cached, records, processes, config.data.max_bad_share)
        captions = [own[stable_hash(config.seed, image.name) % len(own)] for image, own, _ in features.records]
        return features, word_counts(captions)
    tower = model.needed_image_tower()
    side = min(tower.resize.size, math.isqrt(_PIXEL_VALUES // len(tower.mean)))
    encoder, rows = _views(model, config, records, side), range(len(records))
    found, both = readable(encoder, rows, records, processes, config.data.max_bad_share)
    z, s = finite_tensor(both, model).tensor_split([tower.width], dim=1)
    return Features(found, z, len(records) - len(found)), s


def word_counts(captions: Sequence[str]) -> Tensor:
    """How often each caption has each of the commonest words."""
    counted = [Counter(words_of(caption)) for caption in captions]
    words = [word for word, _ in Counter(word for own in counted for word in own).most_common(_WORDS)]
    return torch.tensor([[own[word] for word in words or [""]] for own in counted], dtype=torch.float32)


def _views(model: Model, config: Config, records: Records, side: int) -> Encoder:
    """Gives Z_X joined with the downscaled pixels of S. Both are augmented as in training, or X would be S."""
    tower, seed = model.needed_image_tower(), stable_hash(config.seed, "information")
    views = ViewAugmentation(config.augment, config.views, tower.resize.size)
    resized = ResizedImageCache(tower.resize.squared(views.source_size), config.data.reduced_decoding)
    draws = torch.rand(len(records), 2, DRAWS, generator=torch.Generator().manual_seed(seed))
    partners = task_of(config).partners(records)

    def prepare(row: int) -> Any:
        x = resized(records.image(row))
        return torch.stack([x, x if partners[row] == row else resized(records.image(partners[row]))]), draws[row]

    def encode(prepared: list[Any]) -> np.ndarray:
        pixels, numbers = map(torch.stack, zip(*prepared, strict=True))
        x, s = (views(ViewInputs(pixels[:, view].to(model.device), numbers[:, view])) for view in range(2))
        reduced = F.adaptive_avg_pool2d(tower.levels(s), side).flatten(1)
        with model.inferring():
            return torch.cat([tower(x), reduced], dim=1).float().cpu().numpy()

    return Encoder(prepare, encode, AT_ONCE["image"])
