"""`vtssl.load`. It imports torch only for a model that needs it."""

import os
from typing import TYPE_CHECKING, Any

from vtssl.errors import InputError, checks_arguments
from vtssl.inference.onnx_model import OnnxModel, is_onnx
from vtssl.storage.runs import Run

if TYPE_CHECKING:
    import torch

    from vtssl.network.model import Model


@checks_arguments
def load(path: str | os.PathLike[str], device: "str | torch.device" = "cpu") -> "Model | Any":
    """Loads a model, in eval mode.

    Args:
        path: A run's folder, its `model/` alone or one of its checkpoints. Or a CLIP, SigLIP or open_clip model, by
            its folder or by a hub name that may end in `@REVISION`. It may be wrapped by sentence-transformers,
            or be a peft adapter or the file of an open_clip checkpoint. Or an ONNX export, which gives an `OnnxModel`.
        device: Any of torch's devices, or "auto" for a GPU if there is one. An ONNX export runs on the CPU.

    Raises:
        Error: There is no such model, it is damaged, or the device cannot be used.

    Example:
        ```python
        model = vtssl.load("runs/coco")
        scores = model.similarity(["a.jpg", "b.jpg"], ["a dog on a beach"])
        ```
    """
    if not is_onnx(folder := Run.at(path).path):
        from vtssl.network import loading

        return loading.load(path, device)
    if str(device) not in ("cpu", "auto"):
        raise InputError(
            f"vtssl runs an ONNX export on the CPU. To compute on {device}, use the run that it came from."
        )
    return OnnxModel(folder)


def load_on(path: str, device: str) -> "Model | Any":
    """For a command, whose `device` is the setting of that name."""
    if is_onnx(Run.at(path).path):
        return load(path, device)
    from vtssl.runtime.devices import choose_device

    return load(path, choose_device(device))
