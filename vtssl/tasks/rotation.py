"""Rotation prediction (Gidaris et al., 2018): X is an image turned by a multiple of 90 degrees, and S says which."""

from functools import partial

import torch
from torch import Tensor

from vtssl.data.sampling.samplers import Sample
from vtssl.network.heads.predictor import TURNS
from vtssl.network.model import Model
from vtssl.seeds import stable_hash
from vtssl.tasks.base import Caches
from vtssl.tasks.batch import Collator
from vtssl.tasks.prediction import ImageCollator, PredictionTask


class Rotation(PredictionTask):
    passes = TURNS

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        return ImageCollator(self, model, training, partial(_turns, self.config.seed), cache=None)


def _turns(seed: int, sample: Sample) -> Tensor:
    """The number of quarter turns. Four successive epochs show an image at all four."""
    return torch.tensor((stable_hash(seed, "turns", sample.image.name) + sample.epoch) % TURNS)
