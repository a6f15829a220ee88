"""Eq. 4: the model's forward pass for training, and the terms that it feeds."""

from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.data.batching.batch import Batch
from vtssl.distributed import Processes
from vtssl.errors import InputError
from vtssl.kernels.precision import computing_in
from vtssl.model import Model
from vtssl.objectives.contrastive import BOUNDS, Negatives
from vtssl.objectives.inputs import widen
from vtssl.objectives.predictive import discrete_predictive, forward_predictive, inverse_predictive
from vtssl.settings.config import Config
from vtssl.tasks.base import Targets, Task, counted


class Encoded(NamedTuple):
    """What a chunk of a batch gives to the loss."""

    joint: Tensor | None
    """(rows, 2, dim): both sides of each pair, for terms that need the whole batch."""
    sums: dict[str, Tensor]
    """Terms that need one row at a time, summed over the chunk."""


class TrainingModule(nn.Module):
    """Every parameter is used inside `forward`, since DDP silently gets wrong any that is used outside."""

    def __init__(self, model: Model, config: Config, precision: str = "fp32") -> None:
        super().__init__()
        self.model = model
        self.precision = precision
        self._objective = objective = config.objective
        self._modalities = config.data.pairing.sides
        weights = {"contrastive": objective.contrastive, "forward": objective.forward, "inverse": objective.inverse}
        weights |= dict.fromkeys(model.task.terms if model.task else (), objective.forward)
        self.weights = {name: weight for name, weight in weights.items() if weight}
        self._frozen_batch_norm = config.image.frozen_batch_norm
        for name, tower in model.towers().items():
            if getattr(config, name).frozen:
                tower.freeze()
        model.log_temperature.requires_grad_(objective.learn_temperature)
        self._freeze_unused()
        for tower in (tower for tower in model.towers().values() if not tower.frozen):
            if config.train.checkpoint_activations:
                tower.checkpoint_activations()
            if config.train.compile:
                tower.compile_backbone()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._frozen_batch_norm:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def forward(self, chunk: Batch) -> Encoded:
        return self._predict(chunk, self.model.task) if self.model.task else self._compare(chunk)

    def divisors(self, batch: Batch, rows: int, processes: Processes) -> dict[str, Tensor | int]:
        """What each term is a mean over, in the whole batch: its pairs, or its targets, which vary by row."""
        if not self.model.task:
            return dict.fromkeys(self.weights, rows)
        targets = cast(Targets, batch.s)
        own = torch.stack([counted(targets[name]).sum() for name in self.weights])
        return dict(
            zip(self.weights, processes.sum(own.to(self.model.device, non_blocking=True)).clamp(min=1), strict=True)
        )

    def _predict(self, chunk: Batch, task: Task) -> Encoded:
        s = cast(Targets, chunk.s)
        with computing_in(self.precision, self.model.device):
            logits = task(self.model.first_tower, chunk.x, s)
        return Encoded(None, {name: discrete_predictive(logits[name], s[name][counted(s[name])]) for name in logits})

    def _compare(self, chunk: Batch) -> Encoded:
        objective = self._objective
        with computing_in(self.precision, self.model.device):
            # X last, so that its backward pass frees the image's activations before S's gradients take room.
            compares = self.weights.keys() & {"contrastive", "inverse"}
            zs = self.model.represent(self._modalities[1], chunk.s) if compares else None
            zx = self.model.represent(self._modalities[0], chunk.x)
            decoded = self.model.decoder(zx) if self.model.decoder else None
        z = torch.stack([widen(side) for side in (zx, zs) if side is not None], dim=1)
        projected = self.model.head(z.flatten(0, 1)).unflatten(0, z.shape[:2])
        joint, sums = None, {}
        if "contrastive" in self.weights:
            scored = F.normalize(projected, dim=2) if objective.normalize else projected
            # Each side carries the root of the temperature, whose gradient then travels with theirs.
            joint = scored * (-self.model.log_temperature / 2).exp()
        if decoded is not None:
            s = self.model.needed_image_tower().levels(cast(Tensor, chunk.s))
            sums["forward"] = forward_predictive(decoded, s, objective.reconstruction) * len(z)
        if "inverse" in self.weights:
            compared = z if objective.inverse_on == "features" else projected
            compared = F.normalize(compared, dim=2) if objective.inverse_normalize else compared
            sums["inverse"] = inverse_predictive(*compared.unbind(dim=1)) * len(z)
        return Encoded(joint, sums)

    def joint_sums(self, joint: Tensor, keys: Tensor, rows: int, processes: Processes) -> dict[str, Tensor]:
        """The terms that need the whole batch of `rows` pairs, summed over this process's share of it."""
        kind = self._objective.negatives
        negatives = Negatives(rows, kind != "one_way", kind == "both_views", keys, processes)
        return {"contrastive": BOUNDS[self._objective.bound](joint[:, 0], joint[:, 1], negatives)}

    def _freeze_unused(self) -> None:
        """DDP would wait for the gradient of a parameter that the loss never reaches, such as BERT's pooler."""
        model = self.model
        x, s = (
            model.task.example(model.first_tower)
            if model.task
            else (model.tower(m).example() for m in self._modalities)
        )
        # In fp32, since an emulated precision is slow.
        precision, self.precision = self.precision, "fp32"
        joint, sums = self.eval()(Batch(x, s, torch.empty(2, 0)))
        self.precision = precision
        total = [part.sum() for part in (joint, *sums.values()) if part is not None and part.requires_grad]
        if not total:
            raise InputError("No weight is left to train. Unfreeze a tower, or choose another head.kind.")
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(total, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
