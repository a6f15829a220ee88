"""The distillation term: a student learns where its teacher puts each input, and how the teacher ranks the others."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

# The squared distances of unit vectors are small beside the divergences.
_DISTANCE = 2.0


def distillation_sum(
    student: Tensor, teacher: Tensor, temperature: float, gather: Callable[[Tensor], Tensor]
) -> Tensor:
    """Summed over this process's share. Both are (n, 2, d): an image and a text at unit length, which need be no pair.

    For each side it adds the squared distance from the teacher's embedding, and the Kullback-Leibler divergence from
    the teacher's softmax over all of the batch's other side.
    """
    every_student, every_teacher = gather(torch.stack([student, teacher], dim=1)).unbind(dim=1)
    total = _DISTANCE * (student - teacher).square().sum()
    for side, other in ((0, 1), (1, 0)):
        own = (student[:, side] @ every_student[:, other].T / temperature).log_softmax(dim=1)
        wanted = (teacher[:, side] @ every_teacher[:, other].T / temperature).log_softmax(dim=1)
        total = total + F.kl_div(own, wanted.detach(), reduction="sum", log_target=True)
    return total / 2
