"""How the processes hold the model while it trains: each a whole copy, or each a part of every weight."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from vtssl.errors import InputError
from vtssl.network.cached import CachedTower
from vtssl.network.model import Model
from vtssl.runtime.distributed import ALONE, Processes
from vtssl.runtime.sharded import whole
from vtssl.tasks.batch import Batch
from vtssl.training.module import Outputs, TrainingModule

T = TypeVar("T")


class Parallel:
    """Each process has the whole model. If there are several, DDP averages their gradients."""

    def __init__(self, module: TrainingModule, processes: Processes = ALONE) -> None:
        self.module = module
        self._ddp = _data_parallel(module) if processes.count > 1 else None

    def __call__(self, chunk: Batch, only_joint: bool) -> Outputs:
        return (self._ddp or self.module)(chunk, only_joint)

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """A forward and a backward pass. After the last of a step, the gradients are the mean over the processes."""
        with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
            yield

    def using(self, work: Callable[[], T]) -> T:
        """Runs `work`, which uses the model outside a step. Every process must call it."""
        return work()

    def release(self) -> None:
        """Leaves the model plain and whole in every process."""
        self.module.patch_dropout.detach()


class Sharded(Parallel):
    """FSDP2: each process has some rows of each weight, and a block is gathered only while it runs.

    So all processes must run each block equally often. What is `cached` runs only for a process's new inputs, and
    stays whole. So do scalars, which FSDP refuses, and the terms' weights, which belong to the user.
    """

    def __init__(self, module: TrainingModule, processes: Processes, cached: Iterable[CachedTower] = ()) -> None:
        super().__init__(module)
        model, self._processes = module.model, processes
        for weight in module.parameters():
            processes.copy_from_main(weight.data)
        kept = {weight for weight in model.parameters() if not weight.ndim}.union(*(own.weights for own in cached))
        self._replicated = [*(w for w in model.parameters() if w in kept), *module.term_modules.parameters()]
        self._plain = {name: (w, w.stride()) for name, w in model.named_parameters() if w not in kept}
        blocks = [block for block in _blocks(model) if not kept.issuperset(block.parameters())]
        # fully_shard cannot be undone, so the modules are copied first. The copies share the tensors.
        tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._parts, dropout = copy.deepcopy((dict(model.named_children()), module.patch_dropout), tensors)
        dropout.detach()
        root: Any = _Root(model)
        self._root = root
        mesh = init_device_mesh(model.device.type, (processes.count,))
        for unit in (*blocks, root):
            weights = [weight for weight in unit.parameters() if type(weight) is nn.Parameter and weight not in kept]
            for weight in weights:
                weight.data = weight.data.contiguous()
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=kept)
            for weight in weights:
                weight.data = weight.new_empty(0)
        if module.has_experts:
            if not hasattr(root, "set_reduce_scatter_unused_params"):
                raise InputError("To shard a mixture of experts, upgrade torch.")
            root.set_reduce_scatter_unused_params(True)

    def __call__(self, chunk: Batch, only_joint: bool) -> Outputs:
        return self.using(partial(self.module, chunk, only_joint))

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """FSDP exchanges gradients in each, since to wait for the last it would have to keep them whole."""
        yield
        for gradient in (weight.grad for weight in self._replicated if is_last and weight.grad is not None):
            self._processes.sum(gradient).div_(self._processes.count)

    def using(self, work: Callable[[], T]) -> T:
        return self._root(work)

    @torch.no_grad()
    def release(self) -> None:
        model = self.module.model
        for name, (weight, stride) in self._plain.items():
            values = whole(model.get_parameter(name))
            weight.data = values.new_empty_strided(values.shape, stride).copy_(values)
        for name, part in self._parts.items():
            setattr(model, name, part)


class _Root(nn.Module):
    """Holds what belongs to no block. It takes a function, since FSDP would copy a batch's tokens to the GPU."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def _blocks(model: Model) -> Iterator[nn.Module]:
    """The towers', unless one shares a weight. Not the caption decoder's, which run once for each group of lengths."""
    owners: dict[Tensor, set[nn.Module]] = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            owners.setdefault(weight, set()).add(module)
    for block in (block for tower in model.towers().values() for block in tower.blocks.modules):
        inside = set(block.modules())
        if all(owners[weight] <= inside for weight in block.parameters()):
            yield block


def _data_parallel(module: nn.Module) -> DistributedDataParallel:
    # torch renamed it.
    known = inspect.signature(DistributedDataParallel).parameters
    buffers = {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False}
    # With device_ids, DDP would copy the tokens to the GPU, and the step would wait to get them back.
    return DistributedDataParallel(module, device_ids=None, gradient_as_bucket_view=True, **buffers)  # type: ignore[arg-type]
