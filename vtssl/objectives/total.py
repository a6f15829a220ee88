"""The whole objective."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor


def ssl_loss(terms: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """Eq. 4: L_SSL = λ_CL L_CL + λ_FP L_FP + λ_IP L_IP, plus each of a user's terms times its weight."""
    return cast(Tensor, sum(weights[name] * term for name, term in terms.items()))
