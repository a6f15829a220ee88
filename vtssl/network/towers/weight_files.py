"""Reading a file of weights without running any code that it holds."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vtssl.errors import InputError, first_line, is_out_of_memory


def read_weights(file: Path) -> dict[str, Any]:
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        return torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # A damaged pickle raises nearly any type.
        if is_out_of_memory(error):
            raise
        if "weights_only" not in str(error):
            raise InputError(f"{file} cannot be read ({first_line(error)}). Copy it again.") from None
        # Not torch's own message, which advises turning the check off.
        raise InputError(
            f"{file} is damaged or holds more than tensors, and unpickling it could run any code. If you trust it, "
            "load it yourself, and save its state_dict alone with safetensors.torch.save_file."
        ) from None
