"""Tensors of which each process holds some rows, and the files in which each process writes its own."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

# The writer makes a whole file in memory, twice. So each process has a file for each group of tensors.
_BYTES_OF_A_GROUP = 2**27


def is_sharded(values: object) -> bool:
    return isinstance(values, DTensor)


def mesh_of(module: nn.Module) -> DeviceMesh | None:
    """The processes that share its weights, if it is sharded."""
    return next((weight.device_mesh for weight in module.parameters() if isinstance(weight, DTensor)), None)


def whole(values: Tensor) -> Tensor:
    """Every process must call it for a sharded tensor."""
    if not isinstance(values, DTensor):
        return values
    return cast(DTensor, values.to(values.device_mesh.device_type)).full_tensor()


def own_rows(values: Tensor) -> Tensor:
    return values.to_local() if isinstance(values, DTensor) else values


def like(values: Tensor, target: Tensor) -> Tensor:
    """`values`, sharded or whole as `target` is."""
    if not isinstance(target, DTensor):
        return whole(values)
    if isinstance(values, DTensor):
        return values
    # A clone, since a view of some rows would keep all of them.
    return dtensor.distribute_tensor(values.detach(), target.device_mesh, [Shard(0)], src_data_rank=None).clone()


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The sharded ones need one exchange between them."""
    kinds: dict[bool, list[Tensor]] = {True: [], False: []}
    for values in tensors:
        kinds[is_sharded(values)].append(values)
    sharded = [whole(nn.utils.get_total_norm(kinds[True]))] if kinds[True] else []
    return nn.utils.get_total_norm([*kinds[False], *sharded])


def write_parts(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Every process writes files with its rows. This is safetensors, since torch's default format is a pickle."""
    from torch.distributed import checkpoint

    ends = itertools.accumulate(own.nbytes for own in tensors.values())
    files = {name: 1 + end // _BYTES_OF_A_GROUP for name, end in zip(tensors, ends, strict=True)}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    # BatchNorm's statistics may differ between processes, and the main one's count.
    planner = checkpoint.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    with _raising_the_cause():
        checkpoint.save(dict(tensors), storage_writer=writer, planner=planner)


def read_parts(folder: Path, mesh: DeviceMesh | None) -> dict[str, Tensor]:
    """The tensors that any number of processes wrote. With a `mesh`, each process reads only its own rows."""
    from torch.distributed import checkpoint

    def empty(size: torch.Size, dtype: torch.dtype) -> Tensor:
        if mesh is None:
            return torch.empty(size, dtype=dtype)
        return dtensor.empty(size, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])

    stored: Any = checkpoint.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    tensors = {name: empty(own.size, own.properties.dtype) for name, own in stored.items()}
    fill_from_parts(tensors, folder)
    return tensors


def fill_from_parts(tensors: Mapping[str, Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    with _raising_the_cause(), warnings.catch_warnings(action="ignore"):  # It warns of no_dist.
        checkpoint.load(dict(tensors), storage_reader=reader, no_dist=True)


@contextmanager
def _raising_the_cause() -> Iterator[None]:
    """torch wraps a failure, such as a full disk, in an error that is not an Exception."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
