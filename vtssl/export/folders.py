"""A tower as a folder that its own library loads, with the maps that follow it."""

from pathlib import Path
from typing import Any, cast

import safetensors.torch
from torch import Tensor, nn

from vtssl.errors import InputError
from vtssl.heads.language_model import LanguageModel
from vtssl.model import Model

LIBRARIES = {"timm": "image", "transformers": "text"}


def save_for_library(model: Model, library: str, folder: Path) -> None:
    side = LIBRARIES[library]
    tower = model.tower(side)
    if tower.library != library:
        raise InputError(f"{library} cannot build this run's {side} tower. Use --format {tower.library or 'onnx'}.")
    if isinstance(model.task, LanguageModel):
        text = model.needed_text_tower()
        text.export(folder, model.task.head.with_backbone(text))
    else:
        tower.export(folder)
    _save_maps(model.projection(side), folder, model.text_map.state_dict(prefix="text_map.") if side == "text" else {})


def _save_maps(head: Any, folder: Path, maps: dict[str, Tensor]) -> None:
    if isinstance(head, nn.Sequential):
        hidden = nn.utils.fuse_linear_bn_eval(cast(nn.Linear, head.hidden), cast(nn.BatchNorm1d, head.norm))
        maps, head = maps | hidden.state_dict(prefix="hidden."), head.out
    maps = maps | head.state_dict(prefix="head.")
    safetensors.torch.save_file(maps, folder / "maps.safetensors")
