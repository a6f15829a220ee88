"""The step. Its loss and gradient are those of the whole batch, however processes and chunks split it."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vtssl.data.batching.batch import Batch
from vtssl.distributed import ALONE, Processes
from vtssl.seeds import stable_hash
from vtssl.settings.config import MIN_TEMPERATURE, Config
from vtssl.training.batch_norm import BatchNormBuffers
from vtssl.training.module import Encoded, TrainingModule
from vtssl.training.optimizer import build_optimizer


class Outcome(NamedTuple):
    terms: dict[str, float]
    """`loss`, and each term before its weight, as means over the whole batch."""
    gradient_norm: float
    temperature: float
    applied: bool
    counts: list[int]


class Step:
    """`wrapped` is the learner inside DDP, or the learner itself. A batch is this process's share."""

    def __init__(
        self, module: TrainingModule, wrapped: nn.Module, config: Config, processes: Processes = ALONE
    ) -> None:
        self.module = module
        self.optimizer = build_optimizer(module.model, config)
        self.scaler = torch.amp.GradScaler(module.model.device.type, enabled=module.precision == "fp16")
        self.processes = processes
        self._wrapped = wrapped
        self._train = config.train
        self._seed = config.seed
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._batch_norm = BatchNormBuffers(module.train())

    def __call__(self, batch: Batch, step: int, lr: float, counts: list[int]) -> Outcome:
        """Updates the weights, unless anything is not finite. `counts` come back summed over processes."""
        terms = self.backward(batch, step)
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        shared = torch.stack([norm, self.module.model.log_temperature.detach().exp()]) / self.processes.count
        # One exchange and one wait for the device, after which all processes take the same decision.
        report = [*shared, self._batch_norm.largest(), *terms.values(), *(norm.new_full((), count) for count in counts)]
        gradient_norm, temperature, largest, *rest = self.processes.sum(torch.stack(report)).tolist()
        applied = all(map(math.isfinite, (gradient_norm, largest, *rest)))
        if applied:
            if self._train.clip_norm and gradient_norm > self._train.clip_norm:
                nn.utils.clip_grads_with_norm_(self._parameters, self._train.clip_norm, norm)
            self._update(lr)
        else:
            self._batch_norm.restore()
        self.scaler.update()
        self.optimizer.zero_grad()
        means = dict(zip(terms, rest, strict=False))
        return Outcome(means, gradient_norm, temperature, applied, [round(count) for count in rest[len(terms) :]])

    def backward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Leaves the whole batch's gradient in the parameters, and returns this process's part of each term.

        This is gradient caching. The later chunks are first encoded without a graph. The first chunk's
        backward pass then gives the gradient of their embeddings too, and each is encoded again to pass
        its own on to the weights. With one chunk, that is the plain step.
        """
        rows = self._train.batch_size
        chunks, divisors = self._chunks(batch, rows), self.module.divisors(batch, rows, self.processes)
        self._batch_norm.remember()
        cached = []
        if "contrastive" in self.module.weights and len(chunks) > 1:
            with torch.no_grad():
                cached = [self._encode(chunks, index, step).joint for index in range(1, len(chunks))]
            self._batch_norm.restore()
        leaves = [joint.requires_grad_() for joint in cached if joint is not None]
        parts = []
        for index in range(len(chunks)):
            with self._exchanging_gradients(index == len(chunks) - 1):
                joint, sums = self._encode(chunks, index, step)
                if joint is not None and index == 0:
                    sums |= self.module.joint_sums(torch.cat([joint, *leaves]), batch.keys, rows, self.processes)
                terms = self._terms(sums, divisors)
                # DDP averages the processes' gradients, but their parts add up.
                target = self.scaler.scale(terms["loss"] * self.processes.count)
                if joint is not None and index > 0:
                    target = target + (joint * cast(Tensor, leaves[index - 1].grad)).sum()
                # Computing activations again would count the chunk twice in BatchNorm's statistics.
                with self._batch_norm.kept() if self._train.checkpoint_activations else nullcontext():
                    target.backward()
            parts.append({name: value.detach() for name, value in terms.items()})
        return {name: torch.stack([part[name] for part in parts if name in part]).sum() for name in parts[0]}

    @torch.no_grad()
    def measure(self, batch: Batch, rows: int) -> dict[str, float]:
        """The terms of a batch of `rows` pairs, in eval mode."""
        self.share_batch_norm()
        self.module.eval()
        encoded = [self.module(chunk) for chunk in self._chunks(batch, rows)]
        self.module.train()
        sums = {name: torch.stack([part.sums[name] for part in encoded]).sum() for name in encoded[0].sums}
        if encoded[0].joint is not None:
            joint = torch.cat([part.joint for part in encoded])
            sums |= self.module.joint_sums(joint, batch.keys, rows, self.processes)
        terms = self._terms(sums, self.module.divisors(batch, rows, self.processes))
        return dict(zip(terms, self.processes.sum(torch.stack(list(terms.values()))).tolist(), strict=True))

    def share_batch_norm(self) -> None:
        """Before eval mode, so that every process has the model that is saved."""
        self._batch_norm.copy_from_main(self.processes)

    def _chunks(self, batch: Batch, rows: int) -> list[Batch]:
        # The same number on every process, since synchronised BatchNorm meets the others in each.
        largest_share = math.ceil(rows / self.processes.count)
        count = math.ceil(largest_share / (self._train.micro_batch_size or largest_share))
        count = min(count, rows // self.processes.count)
        return [batch.chunk(index, count) for index in range(count)]

    def _encode(self, chunks: list[Batch], index: int, step: int) -> Encoded:
        # Both passes over a chunk, and a resumed run, draw the same dropout.
        seed = stable_hash(self._seed, "dropout", step, self.processes.rank, index)
        torch.default_generator.manual_seed(seed)
        if (kind := self.module.model.device.type) != "cpu":
            torch.get_device_module(kind).manual_seed(seed)
        return self._wrapped(chunks[index])

    def _terms(self, sums: dict[str, Tensor], divisors: dict[str, Tensor | int]) -> dict[str, Tensor]:
        weights = self.module.weights
        means = {name: sums[name] / divisors[name] for name in weights if name in sums}
        zero = self.module.model.log_temperature.new_zeros(())
        return {"loss": sum((weights[name] * mean for name, mean in means.items()), zero), **means}

    def _exchanging_gradients(self, now: bool) -> AbstractContextManager[None]:
        if isinstance(self._wrapped, DistributedDataParallel) and not now:
            return self._wrapped.no_sync()
        return nullcontext()

    def _update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.optimizer.step()
        with torch.no_grad():
            self.module.model.log_temperature.clamp_(min=math.log(MIN_TEMPERATURE))
