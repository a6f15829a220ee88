"""The whole objective."""

from collections.abc import Mapping

from torch import Tensor


def ssl_loss(terms: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """Eq. 4: L_SSL = λ_CL L_CL + λ_FP L_FP + λ_IP L_IP, plus each of a user's terms times its weight."""
    zero = next(iter(terms.values())).new_zeros(())
    # A term of weight 0 is left out, since 0 times NaN is NaN.
    return sum((weights[name] * term for name, term in terms.items() if weights[name]), zero)
