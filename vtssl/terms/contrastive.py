"""The contrastive term L_CL (eq. 1)."""

import math

from torch import Tensor
from torch.nn import functional as F

from vtssl.model import Model
from vtssl.objectives.contrastive import BOUNDS, Negatives
from vtssl.settings.sections import MIN_TEMPERATURE, Objective
from vtssl.terms.base import BaseTerm, Encoded, Share


class Contrastive(BaseTerm):
    """It trains the temperature, which is stored in the model, since saved runs have it there."""

    joint = True

    def __init__(self, weight: float, objective: Objective, model: Model) -> None:
        super().__init__(weight, objective)
        model.log_temperature.requires_grad_(objective.learn_temperature)

    def forward(self, encoded: Encoded) -> Tensor:
        scored = F.normalize(encoded.projections, dim=2) if self.objective.normalize else encoded.projections
        # Each side is divided by the root of the temperature, so that no score matrix has to be.
        return scored * (-encoded.model.log_temperature / 2).exp()

    def total(self, rows: Tensor, share: Share) -> Tensor:
        kind = self.objective.negatives
        negatives = Negatives(share.rows, kind != "one_way", kind == "both_views", share.keys, share.processes)
        return BOUNDS[self.objective.bound](rows[:, 0], rows[:, 1], negatives)

    def after_update(self, model: Model) -> None:
        model.log_temperature.detach().clamp_(min=math.log(MIN_TEMPERATURE))
