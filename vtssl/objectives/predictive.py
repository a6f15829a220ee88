"""L_IP, the inverse-predictive term: it discards what the signal cannot predict."""

from torch import Tensor

from vtssl.objectives.inputs import check_pairs, widen


def inverse_predictive(zx: Tensor, zs: Tensor) -> Tensor:
    """Eq. 3: the squared distance between the rows of two (n, d) tensors, summed over d, averaged over n.

    The rows are used as given. Alone, this term collapses both towers to a constant.
    """
    check_pairs(zx, zs)
    return (widen(zx) - widen(zs)).square().sum(dim=1).mean()
