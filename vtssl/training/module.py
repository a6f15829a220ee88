"""The module that trains: the model together with the terms of its loss."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vtssl.console import is_main_process, log
from vtssl.errors import InputError
from vtssl.network import trainable
from vtssl.network.model import Model
from vtssl.network.towers.patch_dropout import PatchDropout
from vtssl.runtime.devices import send
from vtssl.runtime.distributed import ALONE
from vtssl.settings.config import Config
from vtssl.tasks.base import task_of
from vtssl.tasks.batch import Batch
from vtssl.tasks.terms.base import BaseTerm, Encoded, Share


class Outputs(NamedTuple):
    """What a micro-batch gives to the loss, by the names of the terms."""

    rows: dict[str, Tensor]
    """For each joint term, a row for each pair."""
    sums: dict[str, Tensor]
    """For each other term, its sum over the micro-batch."""


class TrainingModule(nn.Module):
    """Runs the task's terms, and the user's `own_terms`, on a micro-batch."""

    def __init__(
        self, model: Model, config: Config, precision: str = "fp32", own_terms: Mapping[str, BaseTerm] = {}
    ) -> None:
        super().__init__()
        self.model, self.precision, self._config = model, precision, config
        self.terms = task_of(config).terms() | dict(own_terms)
        # With a prefix, since a ModuleDict refuses names such as "forward".
        self.term_modules = nn.ModuleDict({f"term:{name}": term for name, term in self.terms.items()}).to(model.device)
        self.weights = {name: term.weight for name, term in self.terms.items()}
        self.joint_terms = {name: term for name, term in self.terms.items() if term.joint}
        self.patch_dropout = PatchDropout(config.image.patch_dropout, config.seed)
        compares = any(term.compares for term in self.terms.values())
        self._sides = config.task.sides if compares else config.task.sides[:1]
        # The weights that a batch may or may not reach: those of a mixture of experts, and of the terms.
        experts = [weight for name, weight in model.named_parameters() if "expert" in name]
        self.has_experts = bool(experts)
        self._sometimes_used = [*experts, *self.term_modules.parameters()]

    def prepare(self) -> Self:
        """Has the towers frozen, compiled and checkpointed as the settings ask."""
        trainable.set_trainable(self.model, self._config, self.patch_dropout)
        self._freeze_unused()
        trainable.save_time_or_memory(self.model, self._config)
        return self

    def train(self, mode: bool = True) -> Self:
        """Leaves the terms' modes alone, since a user's loss may hold a teacher in eval mode."""
        self.training = mode
        trainable.set_mode(self.model, mode, self._config.image.frozen_batch_norm)
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for the model and the terms. Afterwards the model trains, and each term has its own modes again."""
        modes = {module: module.training for module in self.term_modules.modules()}
        self.eval().term_modules.eval()
        try:
            yield
        finally:
            self.train().term_modules.train()
            for module, mode in modes.items():
                module.training = mode

    def forward(self, chunk: Batch, only_joint: bool = False) -> Outputs:
        encoded = Encoded(self.model, chunk, self._sides, self.precision)
        # The joint terms go first, so that they get the same dropout with and without the others.
        rows = {name: term(encoded) for name, term in self.joint_terms.items()}
        others = {} if only_joint else {name: term for name, term in self.terms.items() if not term.joint}
        return Outputs(rows, {name: term(encoded) for name, term in others.items()})

    def joint_sums(self, chunks: list[dict[str, Tensor]], share: Share) -> dict[str, Tensor]:
        """The sum of each joint term over this process's share, from the `rows` of all its micro-batches."""
        terms = self.joint_terms.items()
        return {name: term.total(torch.cat([rows[name] for rows in chunks]), share) for name, term in terms}

    def counts(self, batch: Batch, share: Share) -> dict[str, Tensor | int]:
        """How many items of the whole batch each term is a mean over."""
        own = {name: count for name, term in self.terms.items() if (count := term.count(batch)) is not None}
        totals = {name: share.processes.sum(send(n, self.model.device)) for name, n in own.items()}
        return {name: totals[name].clamp(min=1) if name in totals else share.rows for name in self.terms}

    def zero_from_sometimes_used(self) -> Tensor | int:
        """A zero that gives those weights a gradient in every backward pass, since DDP waits for each."""
        # Sharding empties the weights that it replaces, and gives those their zeros itself.
        return sum(own.flatten()[:0].sum() for own in self._sometimes_used if own.requires_grad and own.numel())

    @torch.no_grad()
    def _build_lazy_layers(self, rows: dict[str, Tensor], share: Share) -> None:
        """The optimiser and DDP need every shape, and a joint term's loss has not been called yet."""
        for name, term in self.terms.items():
            if term.joint and any(map(is_lazy, term.state_dict(keep_vars=True).values())):
                term.total(rows[name], share)
            if any(map(is_lazy, term.state_dict(keep_vars=True).values())):
                raise InputError(f"The term {name} has a lazy layer that it does not use in eval mode. Give its size.")

    def _freeze_unused(self) -> None:
        """Freezes the weights that the loss never reaches, such as BERT's pooler, since DDP would wait for them."""
        # In fp32, since an emulated precision is slow.
        precision, self.precision = self.precision, "fp32"
        with self.evaluating():
            rows, sums = self(example := task_of(self._config).example(self.model))
            self._build_lazy_layers(rows, Share(len(example.keys), example.keys, ALONE))
        self.precision = precision
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        used = _leaves([*rows.values(), *sums.values()]).union(self._sometimes_used)
        unused = [name for name, weight in weights.items() if weight not in used]
        trainable.freeze(self.model, unused)
        if not any(weight.requires_grad for weight in self.parameters()):
            raise InputError("No weight is left to train. Unfreeze a tower, or choose another head.kind.")
        backbones = tuple(f"{side}_tower.backbone." for side in self._sides)
        odd = [name for name in unused if name.startswith(backbones) and not re.search("pooler|mask_token", name)]
        if odd and is_main_process():
            log.warning(f"The loss does not depend on {len(odd)} weights, such as {odd[0]}. They are not trained.")


def _leaves(outputs: list[Tensor]) -> set[Tensor]:
    """The weights in the outputs' graph. A backward pass would find them too, but need room for all gradients."""
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


class TermsState:
    """The terms' `state_dict`, and the buffers that it leaves out, such as the memory bank of a lightly loss."""

    def __init__(self, terms: nn.Module, device: torch.device) -> None:
        self._terms, self._device = terms, device

    def state_dict(self) -> dict[str, Any]:
        return dict(self._terms.named_buffers(remove_duplicate=False)) | self._terms.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for prefix, module in self._terms.named_modules(remove_duplicate=False):
            for name in module._non_persistent_buffers_set:
                # Older checkpoints lack these buffers.
                if (saved := state.pop(f"{prefix}.{name}", None)) is not None:
                    own = getattr(module, name)
                    # One that starts as None or empty gets its shape in the first step.
                    if own is not None and own.numel() and own.shape != saved.shape:
                        raise RuntimeError(f"{prefix}.{name} is {list(saved.shape)} there, {list(own.shape)} now.")
                    setattr(module, name, saved.to(self._device))
        self._terms.load_state_dict(state)
