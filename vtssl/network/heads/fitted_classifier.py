"""The classifier that `adapt` fits to labelled images. It is saved with the model, and no gradient reaches it."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from vtssl.formats.files import write_json
from vtssl.inference.stored_probe import Limits, StoredProbe


class FittedClassifier(nn.Module):
    """The buffers of a `StoredProbe` on features of unit length.

    If validation images helped to fit it, it also has their digests, and the logits that they got out of fold.
    """

    weight: Tensor
    bias: Tensor
    digests: Tensor
    out_of_fold: Tensor

    def __init__(self, width: int, classes: list[str], exclusive: bool, held_out: int = 0) -> None:
        super().__init__()
        self.classes, self.exclusive = classes, exclusive
        self.register_buffer("weight", torch.zeros(len(classes), width))
        self.register_buffer("bias", torch.zeros(len(classes)))
        self.register_buffer("digests", torch.zeros(held_out, dtype=torch.int64))
        self.register_buffer("out_of_fold", torch.zeros(held_out, len(classes)))
        for name, unknown in Limits.unknown(len(classes), width)._asdict().items():
            self.register_buffer(f"limits_{name}", torch.from_numpy(unknown))

    def arguments(self) -> dict[str, Any]:
        shape = {"width": self.weight.shape[1], "held_out": len(self.digests)}
        return {"classes": self.classes, "exclusive": self.exclusive} | shape

    def hold(self, probe: StoredProbe) -> None:
        limits = probe.limits or Limits.unknown(*probe.weight.shape)
        arrays = {"weight": probe.weight, "bias": probe.bias} | {f"limits_{k}": v for k, v in limits._asdict().items()}
        for name, values in arrays.items():
            self.get_buffer(name).copy_(torch.from_numpy(np.asarray(values)))

    def probe(self) -> StoredProbe:
        own = {name: values.float().cpu().numpy() for name, values in self.named_buffers()}
        limits = Limits(*(own[f"limits_{name}"] for name in Limits._fields))
        known = limits if np.isfinite(limits.floor).all() else None
        return StoredProbe(own["weight"], own["bias"], self.classes, self.exclusive, "image", unit=True, limits=known)

    def export(self, folder: Path) -> None:
        safetensors.torch.save_file({"weight": self.weight, "bias": self.bias}, folder / "classifier.safetensors")
        write_json(folder / "classes.json", {"classes": self.classes})
