"""The forward-predictive term L_FP (eq. 2), for each kind of signal."""

from typing import cast

from torch import Tensor

from vtssl.data.batching.batch import Batch
from vtssl.heads.predictor import Targets, counted
from vtssl.objectives.predictive import discrete_predictive, forward_predictive
from vtssl.terms.base import BaseTerm, Encoded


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
