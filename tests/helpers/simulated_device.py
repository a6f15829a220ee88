"""A simulated GPU, on which `pytest -p simulated_device -m gpu` runs the GPU tests with no GPU.

Its tensors keep real values on the CPU, and follow CUDA's rules: an operation refuses tensors of two devices, and
whatever needs a value on the host counts as a wait. With SIMULATED_FLOAT64=0 it lacks float64, as Apple's GPU does.
It has no half precision, streams or collectives. Importing this registers it for good, so it needs its own process.
"""

import os
import traceback

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "simulated"
HAS_FLOAT64 = os.environ.get("SIMULATED_FLOAT64") != "0"

waits = None
"""If it is a list, the place in vtssl of each wait is added to it."""

aten = torch.ops.aten
_READS_VALUES = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.allclose, aten.masked_select, aten.bincount}
_READS_VALUES |= {aten._unique2, aten.unique_dim, aten.unique_consecutive}
# As on CUDA, their indices may be on the host.
_INDEXES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64 and not HAS_FLOAT64:
            raise TypeError("This device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.on_host})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, *args, **(kwargs or {}))


def _compute(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    starts_there = any(isinstance(tensor, OnDevice) for tensor in tensors)
    ends_there = torch.device(kwargs["device"]).type == NAME if kwargs.get("device") else starts_there
    if _waits(operator, args, kwargs, tensors, starts_there != ends_there) and waits is not None:
        ours = [frame for frame in traceback.extract_stack() if f"{os.sep}vtssl{os.sep}" in frame.filename]
        waits.append(f"{operator} in {ours[-1].filename}:{ours[-1].lineno}" if ours else str(operator))
    args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.on_host, (args, kwargs))
    result = operator(*args, **kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
    changed = {id(getattr(t, "on_host", t)): t for t in tensors} if operator._schema.is_mutable else {}

    def placed(values):
        return changed[id(values)] if id(values) in changed else OnDevice(values) if ends_there else values

    return tree_map_only(torch.Tensor, placed, result)


def _waits(operator, args, kwargs, tensors, moves):
    """Whether CUDA would make the host wait. Raises where it would refuse."""
    kind = operator.overloadpacket
    places = {isinstance(tensor, OnDevice) for tensor in tensors if tensor.ndim or isinstance(tensor, OnDevice)}
    if kind is aten.copy_:
        return isinstance(args[0], OnDevice) != isinstance(args[1], OnDevice) and not any(args[2:])
    if kind is aten._to_copy:
        return moves and not kwargs.get("non_blocking")
    if kind in _INDEXES and isinstance(args[0], OnDevice):
        return any(i is not None and (i.dtype == torch.bool or not isinstance(i, OnDevice)) for i in args[1])
    if len(places) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    return kind in _READS_VALUES


class _Backend(backend_registration._DummyBackendModule):
    def manual_seed(self, seed):
        """Its random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
# These have no tensor of the device among their arguments, or are called below the subclass.
_library = torch.library.Library("aten", "IMPL")
for _maker in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    _library.impl(_maker, lambda *args, _maker=_maker, **kwargs: _compute(_maker, *args, **kwargs), "PrivateUse1")
_library.impl("_copy_from", lambda old, new, *rest: _compute(aten.copy_.default, new, old, *rest), "PrivateUse1")
_library.impl("arange", lambda end, **kwargs: _compute(aten.arange.default, end, **kwargs), "PrivateUse1")
_library.impl("arange.start", lambda *ends, **kwargs: _compute(aten.arange.start, *ends, **kwargs), "PrivateUse1")
torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
# Module.to then keeps tied weights tied, as it does for CUDA.
torch.__future__.set_swap_module_params_on_conversion(True)
