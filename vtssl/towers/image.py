"""The image tower: any timm model, or the paper's own for drawings."""

import json
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path
from torch import Tensor, nn

from vtssl.console import log
from vtssl.data.images.decoding import Resize
from vtssl.errors import InputError, did_you_mean
from vtssl.settings import sections
from vtssl.towers import conv4
from vtssl.towers.base import Tower, dropout_options, without_nulls
from vtssl.towers.hub import check_reachable, explained

# Arguments of timm's factory, not of an architecture. Some of them name files to load.
_NOT_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "num_classes", "in_chans")


class ImageTower(Tower):
    """Takes (n, 3, size, size): bytes, or floats that `normalize` has made."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, description: dict[str, Any]) -> None:
        super().__init__()
        if description["small_stem"]:
            _shrink_stem(backbone)
        self.backbone = backbone.to(memory_format=torch.channels_last)
        self.description = description
        self.resize = Resize(description["size"], description["interpolation"])
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(description[name]).view(-1, 1, 1), persistent=False)
        self._measure()

    @classmethod
    def build(cls, settings: sections.Image, size: int) -> Self:
        shape = {"size": size, "small_stem": settings.small_stem}
        if settings.name == conv4.NAME:
            if settings.pretrained:
                raise InputError(f"There are no weights for {conv4.NAME}. Set --image.pretrained false.")
            with explained("image.name", settings.name, "Check image.options and data.image_size."):
                about = {
                    "architecture": conv4.NAME,
                    "options": without_nulls(settings.options),
                    **shape,
                    **conv4.PREPROCESSING,
                }
                return cls.restore(about)
        with explained("image.name", settings.name, "Name a timm model, and check image.options."):
            name = _with_source(settings.name)
            architecture, known, options = _look_up(name)
            if settings.pretrained and not (known.get("hf_hub_id") or known.get("url") or known.get("file")):
                raise InputError(f"timm has no weights for {name}. Set --image.pretrained false.")
            if settings.pretrained and known.get("hf_hub_id") and not name.startswith("local-dir:"):
                check_reachable("image.name", known["hf_hub_id"])
            if known.get("fixed_input_size"):
                options["img_size"] = size
            options = _checked(options | without_nulls(settings.options))
            backbone = timm.create_model(name, pretrained=settings.pretrained, num_classes=0, **options)
        preprocessing = {key: backbone.pretrained_cfg[key] for key in ("mean", "std", "interpolation")}
        with explained("image.name", settings.name, f"It may not take data.image_size {size}."):
            return cls(backbone, {"architecture": architecture, "options": options, **shape, **preprocessing})

    @classmethod
    def restore(cls, description: dict[str, Any]) -> Self:
        if description["architecture"] == conv4.NAME:
            return cls(conv4.Conv4(description["size"], **description["options"]), description)
        if not timm.is_model(description["architecture"]):
            raise InputError(f"This timm does not know {description['architecture']}. Upgrade timm.")
        options = _checked(description["options"])
        return cls(timm.create_model(description["architecture"], num_classes=0, **options), description)

    def restarted(self, settings: sections.Image, size: int) -> Self:
        """A run's tower, as the start of another run."""
        own, before = self.description["options"], self.resize.size
        options = own | dropout_options(settings.options, own, "image.options")
        with explained("image.name", settings.name, f"It was trained with data.image_size {before}."):
            tower = self.restore(self.description | {"options": options, "size": size})
            tower.load_state_dict(self.state_dict())
        if size != before:
            log.warning(f"{settings.name} was trained on {before} pixels, and data.image_size is {size}.")
        return tower

    def describe(self, folder: Path) -> dict[str, Any]:
        return self.description

    def identity(self) -> list[object]:
        return [json.dumps(self.description, sort_keys=True)]

    def checkpoint_activations(self) -> None:
        with explained("image.name", self.description["architecture"], "Turn train.checkpoint_activations off."):
            self.backbone.set_grad_checkpointing()

    def example(self) -> Tensor:
        return torch.zeros(2, 3, self.resize.size, self.resize.size, dtype=torch.uint8, device=self.mean.device)

    def levels(self, pixels: Tensor) -> Tensor:
        """Bytes as values from 0 to 1. A tower for drawings sees one channel, with ink as 1."""
        levels = pixels.to(self.mean.dtype) / 255
        return 1 - levels.mean(dim=1, keepdim=True) if self.description.get("ink") else levels

    def normalize(self, pixels: Tensor) -> Tensor:
        return (self.levels(pixels) - self.mean) / self.std

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return self.backbone(self.normalize(pixels) if pixels.dtype == torch.uint8 else pixels)


def _shrink_stem(backbone: nn.Module) -> None:
    if not isinstance(backbone, timm.models.ResNet):
        raise InputError("image.small_stem needs one of timm's ResNets as image.name.")
    backbone.conv1 = nn.Conv2d(3, backbone.bn1.num_features, 3, padding=1, bias=False)
    backbone.maxpool = nn.Identity()


def _with_source(name: str) -> str:
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if timm.is_model(name.removeprefix("timm/")):
        return name.removeprefix("timm/")
    if name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return name
    if name.count("/") == 1 and not name.startswith((".", "/", "~")):
        return f"hf-hub:{name}"
    hint = did_you_mean(name, timm.list_pretrained() if "." in name else timm.list_models())
    raise InputError(f"image.name is {name}, which is neither a timm model nor a folder.{hint}")


def _look_up(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The architecture, its pretrained configuration, and the arguments that were saved with it."""
    source, location = parse_model_name(name)
    if source is None:
        known = timm.models.get_pretrained_cfg(name)
        return name, known.to_dict() if known else {}, {}
    if source != "local-dir":
        check_reachable("image.name", location.partition("@")[0])
    read = load_model_config_from_path if source == "local-dir" else load_model_config_from_hf
    known, architecture, options = read(location)
    return architecture, known, {k: v for k, v in options.items() if not k.startswith(_NOT_OPTIONS)}


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name.startswith(_NOT_OPTIONS):
            raise InputError(f"image.options cannot set {name}: it is not an option of the architecture.")
    return options
