"""The device of the tests marked `gpu`, which is a real one or the simulated one."""

import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from vtssl.runtime.devices import with_float64

DEVICE = torch.accelerator.current_accelerator(check_available=True)
IS_CUDA = DEVICE is not None and DEVICE.type == "cuda"

needs_cuda = pytest.mark.skipif(not IS_CUDA, reason="needs CUDA")
needs_float64 = pytest.mark.skipif(DEVICE is None or with_float64(DEVICE) != DEVICE, reason="needs float64 on a GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@contextmanager
def counting_waits():
    """Yields a list, which afterwards says where the host waited for the device."""
    found = []
    if simulated := sys.modules.get("simulated_device"):
        with mock.patch.object(simulated, "waits", found):
            yield found
        return
    if not IS_CUDA:
        pytest.skip("this device does not report its waits")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield found
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing CUDA operation" in str(w.message)]
