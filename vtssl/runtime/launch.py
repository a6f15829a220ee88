"""Joining the processes that `accelerate launch` or torchrun started, each on its own device."""

import atexit
import inspect
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from vtssl.errors import InputError, first_line
from vtssl.runtime.devices import choose_device
from vtssl.runtime.distributed import ALONE, Processes, has_launcher
from vtssl.threads import cores_per_process

_START_THEM = "Start them with `accelerate launch --multi_gpu` or torchrun, or unset WORLD_SIZE."
# The variables from which Accelerate reads the number of processes.
_SIZES = {"WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"}
_NOT_DATA_PARALLEL = {"ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"}


class Place(NamedTuple):
    """Where this process computes, and with which others."""

    device: torch.device
    processes: Processes

    def data_parallel(self, module: nn.Module) -> nn.Module:
        """Wraps a module in DDP, if there are several processes."""
        if self.processes.count == 1:
            return module
        # torch renamed it.
        known = inspect.signature(DistributedDataParallel).parameters
        buffers = {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False}
        # With device_ids, DDP would copy the tokens to the GPU, and the step would wait to get them back.
        return DistributedDataParallel(module, device_ids=None, gradient_as_bucket_view=True, **buffers)  # type: ignore[arg-type]


# The place among several processes, once they have met.
_joined: list[Place] = []


def join_launch(name: str = "auto", training: bool = False) -> Place:
    """Joins the other processes of a launch, if there are any. `name` is the setting `device`."""
    if _joined:
        if name not in ("auto", (met_on := _joined[0].device.type)):
            raise InputError(
                f"device is {name}, but the processes of this launch have met on {met_on}, and stay there."
            )
        return _joined[0]
    device = choose_device(name, training)
    # Accelerate's state lasts as long as the process, so it is left alone where it is not needed.
    is_launched = dist.is_initialized() or os.environ.keys() & (_SIZES | _NOT_DATA_PARALLEL)
    place = _meet(device) if is_launched else Place(device, ALONE)
    threads, cores = os.environ.get("OMP_NUM_THREADS"), cores_per_process()
    # Both launchers choose one thread by default. That suits a GPU, but on a CPU it leaves the other cores idle.
    too_few = device.type == "cpu" and has_launcher() and threads == "1"
    too_many = threads is None and torch.get_num_threads() > cores  # torch ignores a container's quota.
    if too_few or too_many:
        torch.set_num_threads(cores)
    if place.processes.count > 1:
        _joined.append(place)
    return place


def leave_launch() -> None:
    """Only after success: NCCL's shutdown waits for the other processes, so one that failed alone would never exit."""
    _joined.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _meet(device: torch.device) -> Place:
    from accelerate import Accelerator

    started_here = not dist.is_initialized()
    try:
        # The step applies the precision itself; see runtime/kernels/precision.py.
        accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no")
    except (ValueError, dist.DistError) as error:
        raise InputError(f"The processes cannot meet ({first_line(error)}). {_START_THEM}") from None
    if started_here and device.type == "cpu":
        atexit.register(leave_launch)
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise InputError(f"vtssl is data-parallel only, and this launch asks for {kind}. Use --multi_gpu.")
    launched = int(os.environ.get("WORLD_SIZE", accelerator.num_processes))
    if launched != accelerator.num_processes:
        raise InputError(f"WORLD_SIZE is {launched}, but {accelerator.num_processes} processes met. {_START_THEM}")
    if launched > 1 and accelerator.device.type != device.type:
        raise InputError(
            f"device is {device.type}, but the processes met on {accelerator.device.type}. Set it to auto."
        )
    return Place(accelerator.device if launched > 1 else device, Processes(accelerator.process_index, launched))
