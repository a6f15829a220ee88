"""Joining the processes that `accelerate launch` or torchrun started, each on its own device."""

import atexit
import os
import socket
import sys
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from vtssl.errors import InputError, first_line
from vtssl.runtime.devices import choose_device
from vtssl.runtime.distributed import ALONE, Processes, has_launcher
from vtssl.threads import cores_per_process

_START_THEM = "Start them with `accelerate launch --multi_gpu` or torchrun, or unset WORLD_SIZE."
# The variables from which Accelerate reads the number of processes.
_SIZES = {"WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"}
# A machine that has been silent for so many seconds counts as lost. Its kernel answers however busy a process is.
MOST_SILENCE = 60


class Place(NamedTuple):
    """Where this process computes, and with which others."""

    device: torch.device
    processes: Processes
    shards: bool = False
    """Whether the launch asks for FSDP."""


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
    shards = _takes_over_fsdp()
    # Accelerate's state lasts as long as the process, so it is left alone where it is not needed.
    is_launched = dist.is_initialized() or os.environ.keys() & {*_SIZES, "ACCELERATE_USE_DEEPSPEED"}
    place = _meet(device)._replace(shards=shards) if is_launched else Place(device, ALONE)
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


def _takes_over_fsdp() -> bool:
    """Unsets Accelerate's variable, with which transformers would leave the weights of most processes empty."""
    is_asked = os.environ.pop("ACCELERATE_USE_FSDP", "false").lower() == "true"
    if is_asked and os.environ.get("FSDP_VERSION", "2") != "2":
        raise InputError("vtssl shards with FSDP2 only. Launch with --fsdp_version 2, or set train.sharded.")
    return is_asked


def _meet(device: torch.device) -> Place:
    from accelerate import Accelerator

    started_here, earlier = not dist.is_initialized(), _connections()
    try:
        # The step applies the precision itself; see runtime/kernels/precision.py.
        accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no")
    except (ValueError, dist.DistError) as error:
        raise InputError(f"The processes cannot meet ({first_line(error)}). {_START_THEM}") from None
    for connection in _connections() - earlier:
        _end_after_silence(connection)
    if started_here and device.type == "cpu":
        atexit.register(leave_launch)
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise InputError(f"vtssl does not run under {kind}. Use --multi_gpu, with train.sharded for large towers.")
    launched = int(os.environ.get("WORLD_SIZE", accelerator.num_processes))
    if launched != accelerator.num_processes:
        raise InputError(f"WORLD_SIZE is {launched}, but {accelerator.num_processes} processes met. {_START_THEM}")
    if launched > 1 and accelerator.device.type != device.type:
        raise InputError(
            f"device is {device.type}, but the processes met on {accelerator.device.type}. Set it to auto."
        )
    return Place(accelerator.device if launched > 1 else device, Processes(accelerator.process_index, launched))


def _connections() -> set[int]:
    """The descriptors of this process's TCP connections. Only Linux has the options that they are wanted for."""
    connections = psutil.Process().net_connections("tcp") if sys.platform == "linux" else []
    return {own.fd for own in connections if own.raddr}


def _end_after_silence(descriptor: int) -> None:
    """A dead machine closes nothing. A short timeout on collectives would also end a wait for a slow, live process."""
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, max(1, MOST_SILENCE // 12))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * MOST_SILENCE)
