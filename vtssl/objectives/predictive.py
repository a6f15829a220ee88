"""L_FP keeps what predicts the signal, and L_IP discards what the signal cannot predict."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

from vtssl.objectives.inputs import check_pairs, widen
from vtssl.runtime.devices import send
from vtssl.settings.sections import Reconstruction

# Keeps the logarithm of a black or a white pixel finite.
_CLAMP = 1e-4

_MINUS_LOG_Q: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": lambda r, s: (r - s).square(),
    "bce": lambda r, s: F.binary_cross_entropy_with_logits(r, s, reduction="none"),
    "revbce": lambda r, s: F.binary_cross_entropy_with_logits(s.logit(_CLAMP), r.sigmoid(), reduction="none"),
}


def forward_predictive(decoded: Tensor, s: Tensor, reconstruction: Reconstruction = "mse") -> Tensor:
    """Eq. 2: -log Q(s | R(z_x)), summed over pixels and averaged over the n rows. Both have shape (n, ...).

    `decoded` is the decoder's raw output, and `s` runs from 0 to 1. "mse" is a Gaussian Q, "bce" a Bernoulli
    one with `decoded` as its logits (eq. 5), and "revbce" that with the target and the prediction swapped.
    """
    if decoded.shape != s.shape or reconstruction not in _MINUS_LOG_Q:
        given = f"{tuple(decoded.shape)}, {tuple(s.shape)} and {reconstruction!r}"
        raise ValueError(f"expected two tensors of one shape and one of {', '.join(_MINUS_LOG_Q)}, not {given}")
    return _MINUS_LOG_Q[reconstruction](widen(decoded), widen(s)).sum() / len(s)


def inverse_predictive(zx: Tensor, zs: Tensor) -> Tensor:
    """Eq. 3: the squared distance between the rows of two (n, d) tensors, summed over d, averaged over n.

    The rows are used as given. Alone, this term collapses both towers to a constant.
    """
    check_pairs(zx, zs)
    return (widen(zx) - widen(zs)).square().sum(dim=1).mean()


def discrete_predictive(logits: Tensor, targets: Tensor) -> Tensor:
    """Eq. 2, summed over the rows. Q is categorical for classes, and Bernoulli for rows of booleans."""
    logits, targets = widen(logits), send(targets, logits.device)
    if targets.ndim > 1:
        return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="sum")
    return F.cross_entropy(logits, targets, reduction="sum")


def frequency_logits(counts: Tensor, rows: int, exclusive: bool) -> Tensor:
    """The best logits that ignore the input, for classes of these counts. Half a count more keeps them finite."""
    frequencies = (counts + 0.5) / (rows + 1)
    return frequencies.log() if exclusive else frequencies.logit()
