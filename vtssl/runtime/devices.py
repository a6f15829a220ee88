"""Which device a command computes on, and what differs between devices."""

import os
import shutil
import subprocess

import torch
from torch import Tensor

from vtssl.console import is_main_process, log
from vtssl.errors import InputError, first_line

CPU = torch.device("cpu")

_ANOTHER_BUILD = "install the build of torch that suits it from https://pytorch.org/get-started/locally/"
_MEND_DRIVER = "If the machine has an NVIDIA GPU, reboot it, or install its driver again"


def choose_device(name: str, training: bool = False) -> torch.device:
    """The device that the setting `device` names. Under a launcher, each process of a machine gets its own GPU."""
    if name == "auto":
        name = _best(training)
    if name == "cpu":
        return CPU
    module = torch.get_device_module(name)
    if not module.is_available():
        why = _why_no_cuda() if name == "cuda" else None
        raise InputError(f"device is {name}, but {why or 'this machine has none that torch can use. Set it to auto'}.")
    device = torch.device(name, _own_index(module.device_count()))
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        # Never the CPU instead, since the other processes of a launch might have gone on with their GPUs.
        raise InputError(
            f"The GPU {device} cannot compute ({first_line(error)}). If it is busy, choose another with "
            f"CUDA_VISIBLE_DEVICES. If it is old, as a V100 is, {_ANOTHER_BUILD}. Or set --device cpu."
        ) from None
    return device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to a device without waiting, except to Apple's GPU, which may read it after it is freed."""
    return tensor.to(device, non_blocking=device.type != "mps")


def with_float64(device: torch.device) -> torch.device:
    """`device` if it has float64, and otherwise the CPU."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return CPU
    return device


def _best(training: bool) -> str:
    # `accelerate launch --cpu` sets it.
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes", "y", "on", "t"):
        return "cpu"
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None and (why := _why_no_cuda()) and is_main_process():
        log.warning(f"This runs on the CPU, because {why}. --device cpu silences this warning.")
    # Apple's GPU runs a tower forwards well. But it has no collectives, and lacks some of what training needs.
    if found is None or (found.type == "mps" and (training or int(os.environ.get("WORLD_SIZE", 1)) > 1)):
        return "cpu"
    return found.type


def _own_index(devices: int) -> int:
    if "LOCAL_RANK" not in os.environ:
        return torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return max(0, int(os.environ["LOCAL_RANK"])) % max(1, devices)


def _why_no_cuda() -> str | None:
    """The cause and the remedy, if the machine has an NVIDIA GPU which the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi fails ({first_line(error)}). {_MEND_DRIVER}"
    first = (done.stdout or done.stderr).strip().partition("\n")[0]
    if done.returncode:
        return None if "No devices" in first else f"nvidia-smi fails ({first.rstrip('.')[:200]}). {_MEND_DRIVER}"
    name, _, driver = first.rpartition(", ")
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. To use the {name}, {_ANOTHER_BUILD}"
    return (
        f"torch is built for CUDA {torch.version.cuda} and cannot use the {name} with driver {driver}. "
        f"Check CUDA_VISIBLE_DEVICES, upgrade the driver, or {_ANOTHER_BUILD}"
    )
