"""The contrastive term L_CL (eq. 1)."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.network.model import Model
from vtssl.network.trainable import clamp_temperature
from vtssl.objectives.contrastive import BOUNDS, Negatives
from vtssl.tasks.terms.base import BaseTerm, Encoded, Share


class Contrastive(BaseTerm):
    """It trains the temperature, and for the sigmoid loss the bias. Both are saved with the model."""

    joint = True

    def forward(self, encoded: Encoded) -> Tensor:
        scored = F.normalize(encoded.projections, dim=2) if self.objective.normalize else encoded.projections
        # Each side is divided by the root of the temperature, so that no score matrix has to be.
        scaled = scored * (-encoded.model.log_temperature / 2).exp()
        if self.objective.bound != "sigmoid":
            return scaled
        # One more column, since [x, bias] @ [s, 1] is x @ s + bias.
        column = F.pad(cast(Tensor, encoded.model.logit_bias).view(1, 1), (0, 0, 0, 1), value=1)
        return torch.cat([scaled, column.expand(len(scaled), 2, 1)], dim=2)

    def total(self, rows: Tensor, share: Share) -> Tensor:
        kind = self.objective.negatives
        negatives = Negatives(share.rows, kind != "one_way", kind == "both_views", share.keys, share.processes)
        return BOUNDS[self.objective.bound](rows[:, 0], rows[:, 1], negatives)

    def after_update(self, model: Model) -> None:
        clamp_temperature(model, self.objective.temperature)
