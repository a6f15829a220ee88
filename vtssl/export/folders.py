"""A tower as a folder that its own library loads, with the maps that follow it."""

from pathlib import Path
from typing import Any, cast

import safetensors.torch
from torch import Tensor, nn

from vtssl.errors import InputError
from vtssl.files import write_json
from vtssl.model import Model
from vtssl.tasks.labels import Labels
from vtssl.tasks.language import LanguageModel
from vtssl.towers import conv4
from vtssl.towers.text import quiet, untrained


def save_for_timm(model: Model, folder: Path) -> None:
    tower = model.needed_image_tower()
    about, size = tower.description, tower.resize.size
    if about["small_stem"] or about["architecture"] == conv4.NAME:
        raise InputError("timm cannot build conv4 or a ResNet with image.small_stem. Use --format onnx.")
    preprocessing = {key: about[key] for key in ("mean", "std", "interpolation")}
    # "squash" with no crop is how timm says that the whole image is resized.
    preprocessing |= {"input_size": [3, size, size], "crop_pct": 1.0, "crop_mode": "squash"}
    inherited = {key: tower.backbone.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
    config = {
        "architecture": about["architecture"].partition(".")[0],
        "num_classes": 0,
        "model_args": about["options"],
        "pretrained_cfg": preprocessing | inherited | {"num_classes": 0},
    }
    write_json(folder / "config.json", config)
    weights = {name: tensor.contiguous().clone() for name, tensor in tower.backbone.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    _save_maps(model, folder, {})


def save_for_transformers(model: Model, folder: Path) -> None:
    tower = model.needed_text_tower()
    if tower.averages_words:
        raise InputError("transformers cannot build a tower of word vectors. Use --format onnx.")
    network = tower.backbone
    with quiet():
        if tower.network_config.is_encoder_decoder:
            # AutoModel builds the decoder too, which a run does not keep.
            network = untrained(tower.network_config)
            network.get_encoder().load_state_dict(tower.backbone.state_dict())
        if isinstance(model.task, LanguageModel):
            network = model.task.head.with_backbone(tower)
        network.save_pretrained(folder)
        tower.tokenizer.inner.save_pretrained(folder)
    _save_maps(model, folder, model.text_map.state_dict(prefix="text_map."))


def save_classifier(model: Model, folder: Path) -> None:
    """If the model is fine-tuned."""
    if isinstance(model.task, Labels):
        safetensors.torch.save_file(model.task.linear.state_dict(), folder / "classifier.safetensors")
        write_json(folder / "classes.json", {"classes": model.classes})


def _save_maps(model: Model, folder: Path, maps: dict[str, Tensor]) -> None:
    head: Any = model.head
    if isinstance(head, nn.Sequential):
        hidden = nn.utils.fuse_linear_bn_eval(cast(nn.Linear, head.hidden), cast(nn.BatchNorm1d, head.norm))
        maps, head = maps | hidden.state_dict(prefix="hidden."), head.out
    maps = maps | head.state_dict(prefix="head.")
    safetensors.torch.save_file(maps, folder / "maps.safetensors")
