"""The step. Its loss and gradient are those of the whole batch, however processes and micro-batches split it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication

from vtssl.network.towers.adapters import AdaptersState
from vtssl.objectives.total import ssl_loss
from vtssl.runtime.distributed import ALONE, Processes
from vtssl.runtime.sharded import total_norm
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.tasks.batch import Batch
from vtssl.tasks.terms.base import Share
from vtssl.training.module import Outputs, TermsState, TrainingModule
from vtssl.training.optimizer import OptimizerState, build_optimizer
from vtssl.training.parallel import Parallel


class Outcome(NamedTuple):
    """What a step reports. It is the same in every process."""

    terms: dict[str, float]
    """`loss`, and each term before its weight, as means over the whole batch."""
    gradient_norm: float
    temperature: float
    applied: bool
    counts: list[int]
    bad_terms: list[str]
    """The terms that were not finite, apart from those of weight 0."""


class Step:
    """One optimiser step on this process's share of a batch."""

    def __init__(self, parallel: Parallel, config: Config, processes: Processes = ALONE) -> None:
        self.parallel, self.module = parallel, (module := parallel.module)
        # Weight decay would shrink the parameters of a term that is only a metric.
        trained = nn.ModuleDict({name: term for name, term in module.term_modules.items() if term.weight})
        self.optimizer = build_optimizer(module.model, config, trained)
        self.scaler = torch.amp.GradScaler(module.model.device.type, enabled=module.precision == "fp16")
        # All that a checkpoint holds beside the model. Each has state_dict and load_state_dict.
        self.stateful: dict[str, Any] = {
            "optimizer": OptimizerState(
                self.optimizer, tuple(f"{n}." for n in module.term_modules if n not in trained)
            ),
            "scaler": self.scaler,
            "terms": TermsState(module.term_modules, module.model.device),
            "adapters": AdaptersState(module.model),
        }
        self.processes = processes
        self._train = config.train
        self._seed = config.seed
        # Not those of a metric, whose zero gradients would change how the norm is rounded.
        self._parameters = [p for part in (module.model, trained) for p in part.parameters() if p.requires_grad]
        self._batch_norm = BatchNormBuffers(module.train())

    def __call__(self, batch: Batch, step: int, lr: float, counts: list[int]) -> Outcome:
        """Updates the weights, unless anything is not finite. `counts` come back summed over processes."""
        terms = self.backward(batch, step)
        with implicit_replication():  # It lets sharded and whole gradients into one call.
            self.scaler.unscale_(self.optimizer)
        norm = total_norm(p.grad for p in self._parameters if p.grad is not None)
        shared = torch.stack([norm, self.module.model.log_temperature.detach().exp()]) / self.processes.count
        # One exchange and one wait for the device, after which all processes take the same decision.
        report = [*shared, self._batch_norm.largest(), *terms.values(), *(norm.new_full((), count) for count in counts)]
        gradient_norm, temperature, largest, *rest = self.processes.sum(torch.stack(report)).tolist()
        means, totals = dict(zip(terms, rest, strict=False)), [round(count) for count in rest[len(terms) :]]
        bad_terms = [
            name for name, mean in means.items() if not math.isfinite(mean) and self.module.weights.get(name, 1)
        ]
        applied = not bad_terms and math.isfinite(gradient_norm) and math.isfinite(largest)
        if applied:
            if self._train.clip_norm and gradient_norm > self._train.clip_norm:
                for group in self.optimizer.param_groups:
                    nn.utils.clip_grads_with_norm_(group["params"], self._train.clip_norm, norm)
            self._update(lr)
        else:
            self._batch_norm.restore()
        self.scaler.update()
        self.optimizer.zero_grad()
        return Outcome(means, gradient_norm, temperature, applied, totals, bad_terms)

    def backward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Leaves the whole batch's gradient in the parameters, and returns this process's part of each term.

        A joint term needs every micro-batch at once, so this uses gradient caching (Gao et al., 2021):

        1. Encode every micro-batch but the first with no graph, and cache the rows that the joint terms need.
        2. Encode the first with a graph, and backpropagate the whole batch's loss, to the weights and the cached rows.
        3. Encode each of the others again with a graph, and backpropagate its cached gradient to the weights.
        """
        images, each = self._train.batch_size, batch.pairs_per_x
        share = Share(images * each, batch.keys, replace(self.processes, together=each))
        chunks, counts = self._chunks(batch, images), self.module.counts(batch, share)
        self._batch_norm.remember()
        cached: list[dict[str, Tensor]] = []
        if self.module.joint_terms and len(chunks) > 1:
            with torch.no_grad():
                outputs = [self._encode(chunks, index, step, only_joint=True) for index in range(1, len(chunks))]
            # Detached, so that two terms which return the same tensor each get their own gradient.
            cached = [{name: z.detach().requires_grad_() for name, z in output.rows.items()} for output in outputs]
            self._batch_norm.restore()
        parts = []
        for index in range(len(chunks)):
            with self.parallel.micro_batch(is_last=index == len(chunks) - 1):
                rows, sums = self._encode(chunks, index, step)
                target = self.module.zero_from_sometimes_used()
                if index == 0:
                    self._seed_generators("joint terms", step)
                    sums |= self.module.joint_sums([rows, *cached], share)
                elif cached:
                    gradients = {name: leaf.grad for name, leaf in cached[index - 1].items()}
                    target = target + sum((rows[n] * g).sum() for n, g in gradients.items() if g is not None)
                if sums:
                    parts.append(self._means(sums, counts))
                    # The processes' gradients are averaged, but their parts add up.
                    target = target + self.scaler.scale(parts[-1]["loss"] * self.processes.count)
                # Computing activations again would count the chunk twice in BatchNorm's statistics.
                with self._batch_norm.kept() if self._train.checkpoint_activations else nullcontext():
                    cast(Tensor, target).backward()
        return {name: torch.stack([part[name].detach() for part in parts if name in part]).sum() for name in parts[0]}

    @torch.no_grad()
    def measure(self, batch: Batch, rows: int) -> dict[str, float]:
        """The loss and its terms for a validation batch of `rows` pairs, in eval mode."""
        share = Share(rows, batch.keys, self.processes)
        self.share_batch_norm()
        with self.module.evaluating():
            outputs = self.parallel.using(lambda: [self.module(chunk) for chunk in self._chunks(batch, rows)])
            sums = {name: torch.stack([output.sums[name] for output in outputs]).sum() for name in outputs[0].sums}
            self._seed_generators("validation")
            sums |= self.module.joint_sums([output.rows for output in outputs], share)
        means = self._means(sums, self.module.counts(batch, share))
        return dict(zip(means, self.processes.sum(torch.stack(list(means.values()))).tolist(), strict=True))

    def share_batch_norm(self) -> None:
        """Gives every process the BatchNorm statistics that are saved, before the model is used in eval mode."""
        self._batch_norm.copy_from_main(self.processes)

    def close(self) -> None:
        """The optimiser's state goes first, to make room for the whole model."""
        self.optimizer.state.clear()
        self.parallel.release()

    def _chunks(self, batch: Batch, rows: int) -> list[Batch]:
        # The same number on every process, since synchronised BatchNorm meets the others in each.
        largest_share = math.ceil(rows / self.processes.count)
        count = math.ceil(largest_share / (self._train.micro_batch_size or largest_share))
        count = min(count, rows // self.processes.count)
        return [batch.chunk(index, count) for index in range(count)]

    def _encode(self, chunks: list[Batch], index: int, step: int, only_joint: bool = False) -> Outputs:
        # Both passes over a chunk, and a resumed run, draw the same dropout.
        self._seed_generators("dropout", step, self.processes.rank, index)
        before = sum(len(chunk.keys) // chunk.pairs_per_x for chunk in chunks[:index])
        patches = self.module.patch_dropout
        patches.step, patches.first_row = step, self.processes.share(self._train.batch_size).start + before
        return self.parallel(chunks[index], only_joint)

    def _seed_generators(self, *position: object) -> None:
        seed = stable_hash(self._seed, *position)
        torch.default_generator.manual_seed(seed)
        if (kind := self.module.model.device.type) != "cpu":
            torch.get_device_module(kind).manual_seed(seed)

    def _means(self, sums: dict[str, Tensor], counts: dict[str, Tensor | int]) -> dict[str, Tensor]:
        terms = {name: sums[name] / counts[name] for name in self.module.terms if name in sums}
        return {"loss": ssl_loss(terms, self.module.weights), **terms}

    def _update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.optimizer.step()
        for term in self.module.terms.values():
            term.after_update(self.module.model)


class BatchNormBuffers:
    """Restores BatchNorm's statistics, so that a skipped step or a second forward pass leaves no trace."""

    def __init__(self, module: TrainingModule) -> None:
        changing = [m for m in module.modules() if m.training and getattr(m, "track_running_stats", False)]
        self._buffers = [buffer for module in changing for buffer in module.buffers(recurse=False)]
        self._before = [buffer.clone() for buffer in self._buffers]
        self._zero = module.model.log_temperature.new_zeros(())

    def remember(self) -> None:
        if self._buffers:
            torch._foreach_copy_(self._before, self._buffers)

    def restore(self) -> None:
        if self._buffers:
            torch._foreach_copy_(self._buffers, self._before)

    @contextmanager
    def kept(self) -> Iterator[None]:
        now = [buffer.clone() for buffer in self._buffers]
        yield
        if self._buffers:
            torch._foreach_copy_(self._buffers, now)

    def largest(self) -> Tensor:
        """The largest statistic, since a variance can overflow while the loss stays finite."""
        floats = [buffer for buffer in self._buffers if buffer.is_floating_point()]
        return nn.utils.get_total_norm([self._zero, *floats], math.inf)

    def copy_from_main(self, processes: Processes) -> None:
        """Takes over the main process's statistics. On a CPU each process gathers its own."""
        for buffer in self._buffers:
            processes.copy_from_main(buffer)
