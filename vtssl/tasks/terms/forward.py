"""The forward-predictive term L_FP (eq. 2), for each kind of signal."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.network.heads.predictor import Targets, counted
from vtssl.objectives.inputs import widen
from vtssl.objectives.predictive import discrete_predictive, forward_predictive
from vtssl.runtime.devices import send
from vtssl.tasks.batch import Batch
from vtssl.tasks.terms.base import BaseTerm, Encoded

# Captions of like length are decoded together, so that little of the work is padding.
_LENGTH_GROUPS = 3


class ImagePrediction(BaseTerm):
    """The model's decoder reconstructs the image S from Z_X."""

    compares = False

    def forward(self, encoded: Encoded) -> Tensor:
        model, zx = encoded.model, encoded.features[:, 0]
        assert model.decoder is not None
        with encoded.autocast:
            decoded = model.decoder(zx)
        s = model.needed_image_tower().levels(cast(Tensor, encoded.batch.s))
        return forward_predictive(decoded, s, self.objective.reconstruction) * len(s)


class CaptionPrediction(BaseTerm):
    """The cross-entropy of each token of a caption, given the image and the tokens before it. A mean over tokens."""

    compares = False

    def forward(self, encoded: Encoded) -> Tensor:
        decoder, targets = encoded.model.needed_caption_decoder(), encoded.batch.targets["forward"]
        z, lengths = encoded.distinct_x, counted(targets).sum(dim=1)
        images = torch.arange(len(targets)) // encoded.batch.pairs_per_x
        # An image often has one caption several times, which is then decoded once. They come out shortest first.
        rows, repeats = torch.column_stack([lengths, images, targets]).unique(dim=0, return_counts=True)
        with encoded.autocast:
            seen = decoder.see(z)
        total = z.new_zeros(())
        for group, times in zip(rows.chunk(_LENGTH_GROUPS), repeats.chunk(_LENGTH_GROUPS), strict=True):
            lengths, images, targets = group[:, 0], group[:, 1], group[:, 2 : 2 + int(group[-1, 0])]
            with encoded.autocast:
                logits = decoder(seen.index_select(0, send(images, z.device)), targets)
            nats = F.cross_entropy(widen(logits), send(targets[counted(targets)], z.device), reduction="none")
            total = total + (nats * send(times.repeat_interleave(lengths), z.device)).sum()
        return total

    def count(self, batch: Batch) -> Tensor:
        return counted(batch.targets["forward"]).sum()


class TargetPrediction(BaseTerm):
    """The cross-entropy of the targets under `name`. It is a mean over targets, of which a row may have any number."""

    compares = False

    def __init__(self, weight: float, name: str) -> None:
        super().__init__(weight)
        self._name = name

    def forward(self, encoded: Encoded) -> Tensor:
        targets = cast(Targets, encoded.batch.s)[self._name]
        return discrete_predictive(encoded.logits[self._name], targets[counted(targets)])

    def count(self, batch: Batch) -> Tensor:
        return counted(cast(Targets, batch.s)[self._name]).sum()
