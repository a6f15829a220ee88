"""The distillation term."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.network.teacher import TARGETS
from vtssl.objectives.distillation import distillation_sum
from vtssl.runtime.devices import send
from vtssl.tasks.terms.base import BaseTerm, Encoded, Share


class Distillation(BaseTerm):
    joint = True

    def forward(self, encoded: Encoded) -> Tensor:
        student, batch = F.normalize(encoded.projections, dim=2), encoded.batch
        x, s = (send(batch.targets[name], student.device).to(student.dtype) for name in TARGETS.values())
        return torch.stack([student, torch.stack([x.repeat_interleave(batch.pairs_per_x, dim=0), s], dim=1)], dim=1)

    def total(self, rows: Tensor, share: Share) -> Tensor:
        student, teacher = rows.unbind(dim=1)
        gather = partial(share.processes.gather, rows=share.rows)
        return distillation_sum(student, teacher, self.objective.temperature, gather)
