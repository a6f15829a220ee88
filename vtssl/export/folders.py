"""A tower or a caption decoder as a folder that its own library loads, with the maps that follow it."""

from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from vtssl.network.heads.language_model import LanguageModel
from vtssl.network.model import Model
from vtssl.network.towers.networks import quiet


def _save_tower(model: Model, folder: Path, side: str) -> None:
    if isinstance(model.task, LanguageModel):
        text = model.needed_text_tower()
        text.export(folder, model.task.head.with_backbone(text))
    else:
        model.tower(side).export(folder)
    maps = model.text_map.state_dict(prefix="text_map.") if side == "text" else {}
    for name, layer in linear_layers(model.projection(side)).items():
        maps |= layer.state_dict(prefix=f"{name}.")
    safetensors.torch.save_file(maps, folder / "maps.safetensors")


save_for_timm, save_for_transformers = partial(_save_tower, side="image"), partial(_save_tower, side="text")


def save_as_captioner(model: Model, folder: Path) -> None:
    decoder = model.needed_caption_decoder()
    (folder / "image").mkdir()
    model.needed_image_tower().export(folder / "image")
    with quiet():
        decoder.network.save_pretrained(folder / "decoder")
        decoder.targets.tokenizer.save_pretrained(folder / "decoder")
    safetensors.torch.save_file(decoder.image_map.state_dict(), folder / "image_map.safetensors")


def linear_layers(head: Any) -> dict[str, nn.Linear]:
    """The layers of G in order. An MLP's "hidden" has its BatchNorm fused in, and a ReLU follows it."""
    if isinstance(head, nn.Identity):
        return {}
    if isinstance(head, nn.Linear):
        return {"head": head}
    return {"hidden": nn.utils.fuse_linear_bn_eval(head.hidden, head.norm), "head": head.out}
