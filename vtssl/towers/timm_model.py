"""Any timm model as the image tower."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import timm
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path
from torch import Tensor, nn

from vtssl.errors import InputError, did_you_mean
from vtssl.files import write_json
from vtssl.settings.config import Config
from vtssl.towers.base import without_nulls
from vtssl.towers.hub import check_reachable, explained
from vtssl.towers.image import ImageTower, check_patches, class_and_mean

# Arguments of timm's factory, not of an architecture. Some of them name files to load.
_NOT_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "num_classes", "in_chans")


class TimmTower(ImageTower):
    def __init__(self, backbone: nn.Module, description: dict[str, Any]) -> None:
        if description["small_stem"]:
            _shrink_stem(backbone)
        super().__init__(backbone, description)
        self.library = (
            None if description["small_stem"] else "timm" if self.pooling == "model" else "sentence-transformers"
        )

    @classmethod
    def build(cls, config: Config, captions: Iterable[str] = ()) -> Self:
        settings, size = config.image, config.data.image_size
        shape = {"size": size, "small_stem": settings.small_stem}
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
            patches = getattr(backbone, "patch_embed", None)
            if size != backbone.pretrained_cfg["input_size"][-1] and not getattr(patches, "dynamic_img_pad", False):
                check_patches(size, getattr(patches, "patch_size", None))
            tower = cls(backbone, {"architecture": architecture, "options": options, **shape, **preprocessing})
        return tower._at(size, settings.pooling, {}, settings.name)

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        if not timm.is_model(description["architecture"]):
            raise InputError(f"This timm does not know {description['architecture']}. Upgrade timm.")
        options = _checked(description["options"])
        return cls(timm.create_model(description["architecture"], num_classes=0, **options), description)

    @property
    def prefix_tokens(self) -> int:
        return (
            getattr(self.backbone, "num_prefix_tokens", 1)
            if getattr(self.backbone, "cls_token", None) is not None
            else 0
        )

    def pooled(self, pixels: Tensor) -> Tensor:
        if self.pooling == "class_and_mean":
            return class_and_mean(self.backbone.forward_features(pixels), self.prefix_tokens)
        return self.backbone(pixels)

    def export(self, folder: Path) -> None:
        about, size = self.description, self.resize.size
        preprocessing = {key: about[key] for key in ("mean", "std", "interpolation")}
        # "squash" with no crop is how timm says that the whole image is resized.
        preprocessing |= {"input_size": [3, size, size], "crop_pct": 1.0, "crop_mode": "squash"}
        if self.resize.crop:
            # timm rounds size / crop_pct down, so the exact share could lose a pixel.
            preprocessing |= {"crop_pct": size / (self.resize.short_side + 1e-6), "crop_mode": "center"}
        inherited = {key: self.backbone.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
        config = {
            "architecture": about["architecture"].partition(".")[0],
            "num_classes": 0,
            "model_args": about["options"],
            "pretrained_cfg": preprocessing | inherited | {"num_classes": 0},
        }
        write_json(folder / "config.json", config)
        weights = {name: tensor.contiguous().clone() for name, tensor in self.backbone.state_dict().items()}
        safetensors.torch.save_file(weights, folder / "model.safetensors")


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
