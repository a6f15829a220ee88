"""Any timm model as the image tower."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import timm
from torch import Tensor, nn

from vtssl.errors import InputError, did_you_mean
from vtssl.formats.files import write_json
from vtssl.network.towers.base import without_nulls
from vtssl.network.towers.hub import explained, fetch, is_local, locate, without_scheme
from vtssl.network.towers.image import ImageTower, check_patches, class_and_mean
from vtssl.settings.config import Config

# Arguments of timm's factory, not of an architecture. Some of them name files to load.
_NOT_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "num_classes", "in_chans")
_AS_SAFETENSORS = {
    "pytorch_model.bin": "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}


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
            source, architecture, known, options = _look_up(settings.name)
            if known.get("fixed_input_size"):
                options["img_size"] = size
            options = _checked(options | without_nulls(settings.options))
            weights = _weights(settings.name, known) if settings.pretrained else None
            backbone = timm.create_model(
                source, pretrained=settings.pretrained, pretrained_cfg_overlay=weights, num_classes=0, **options
            )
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
        return timm_prefix_tokens(self.backbone)

    def pooled(self, pixels: Tensor) -> Tensor:
        if self.pooling == "class_and_mean":
            return class_and_mean(self.backbone.forward_features(pixels), self.prefix_tokens)
        return self.backbone(pixels)

    def _resized(self, description: dict[str, Any]) -> Self:
        own, size = description["options"], description["size"]
        if "img_size" not in own or own.get("dynamic_img_size") or size == self.resize.size:
            return super()._resized(description)
        check_patches(size, getattr(getattr(self.backbone, "patch_embed", None), "patch_size", None))
        options = own | {"img_size": size}
        # timm fits position embeddings and windows to another size only as it loads a file.
        with tempfile.TemporaryDirectory() as folder:
            self.export(Path(folder))
            backbone = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **options)
        return type(self)(backbone, description | {"options": options})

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


def timm_prefix_tokens(backbone: nn.Module) -> int:
    return getattr(backbone, "num_prefix_tokens", 1) if getattr(backbone, "cls_token", None) is not None else 0


def _shrink_stem(backbone: nn.Module) -> None:
    if not isinstance(backbone, timm.models.ResNet):
        raise InputError("image.small_stem needs one of timm's ResNets as image.name.")
    backbone.conv1 = nn.Conv2d(3, backbone.bn1.num_features, 3, padding=1, bias=False)
    backbone.maxpool = nn.Identity()


def _look_up(name: str) -> tuple[str, str, dict[str, Any], dict[str, Any]]:
    """The name to give timm, the architecture, its pretrained configuration, and the arguments saved with it."""
    own, at, revision = name.removeprefix("timm/").partition("@")
    if not Path(name).is_dir() and timm.is_model(own):
        found = timm.models.get_pretrained_cfg(own)
        known = found.to_dict() if found else {}
        if at and not known.get("hf_hub_id"):
            raise InputError(f"image.name is {name}, but {own} is not on the Hugging Face hub, so it has no revisions.")
        return own, own, known | ({"hf_hub_id": f"{known['hf_hub_id'].partition('@')[0]}@{revision}"} if at else {}), {}
    is_repository = name.partition("@")[0].count("/") == 1 and not name.startswith((".", "/", "~"))
    if not (Path(name).is_dir() or is_repository or name != without_scheme(name)):
        hint = did_you_mean(own, timm.list_pretrained() if "." in own else timm.list_models())
        raise InputError(f"image.name is {name}, which is neither a timm model nor a folder.{hint}")
    locate(name)
    if not (file := fetch(name, "config.json")):
        raise FileNotFoundError("it has no config.json")
    config = json.loads(file.read_bytes())
    known, saved = config.get("pretrained_cfg", config), config.get("model_args") or {}
    known |= {"hf_hub_id": None if is_local(name) else name, "file": file.parent}
    if saved.get("dynamic_img_size") or saved.get("strict_img_size") is False or saved.get("use_naflex"):
        known["fixed_input_size"] = False
    elif "img_size" in saved:
        known["fixed_input_size"] = True
    options = {key: value for key, value in saved.items() if not key.startswith(_NOT_OPTIONS)}
    return f"local-dir:{file.parent}", config["architecture"], known, options


def _weights(name: str, known: dict[str, Any]) -> dict[str, Any]:
    """What points timm to the weights. Left to fetch them itself, it would ask the hub even for cached ones."""
    if not (repository := known.get("hf_hub_id")):
        if not (known.get("url") or known.get("file")):
            raise InputError(f"timm has no weights for {name}. Set --image.pretrained false.")
        return {}
    locate(repository, known_as=name)
    named = known.get("hf_hub_filename") or "pytorch_model.bin"
    if not (file := fetch(repository, _AS_SAFETENSORS.get(named, named.replace(".bin", ".safetensors")), named)):
        raise FileNotFoundError(f"{named} is neither cached nor to be had from the hub")
    # Any other custom_load describes the file at the model's URL.
    return {"source": "", "file": str(file), "custom_load": known.get("custom_load") == "hf"}


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name.startswith(_NOT_OPTIONS):
            raise InputError(f"image.options cannot set {name}: it is not an option of the architecture.")
    return options
