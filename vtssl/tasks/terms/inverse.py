"""The inverse-predictive term L_IP (eq. 3)."""

from torch import Tensor
from torch.nn import functional as F

from vtssl.objectives.predictive import inverse_predictive
from vtssl.tasks.terms.base import BaseTerm, Encoded


class Inverse(BaseTerm):
    def forward(self, encoded: Encoded) -> Tensor:
        z = encoded.features if self.objective.inverse_on == "features" else encoded.projections
        z = F.normalize(z, dim=2) if self.objective.inverse_normalize else z
        return inverse_predictive(*z.unbind(dim=1)) * len(z)
