"""A transformers vision model as the image tower, or the image half of a CLIP or a SigLIP."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor
from transformers.initialization import no_init_weights

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.network.towers.base import without_nulls
from vtssl.network.towers.hub import explained
from vtssl.network.towers.image import ImageTower, check_patches, class_and_mean
from vtssl.network.towers.layouts import layout_of, model_config
from vtssl.network.towers.networks import (
    checkpoint_activations,
    pretrained,
    published_config,
    quiet,
    stored_config,
    untrained,
    with_options,
)
from vtssl.settings.config import Config

_PROCESSORS = {"clip": "CLIPImageProcessor", "siglip": "SiglipImageProcessor", "siglip2": "Siglip2ImageProcessor"}


class VisionTower(ImageTower):
    """Its own pooling is the model's pooled output, or the class token where the pooler has no published weights."""

    library, stored_key = "sentence-transformers", "transformers"

    @classmethod
    def recognises(cls, config: Config) -> bool:
        found = model_config("image.name", config.image.name)
        return "model_type" in found and "architecture" not in found

    @classmethod
    def build(cls, config: Config, captions: Iterable[str] = ()) -> Self:
        name = config.image.name
        with explained("image.name", name, "Name a vision model, and check image.options."), quiet():
            whole = published_config(name)
            if half := getattr(whole, "vision_config", None):
                whole.vision_config = with_options(half, without_nulls(config.image.options), "image.options")
            else:
                whole = with_options(whole, without_nulls(config.image.options), "image.options")
            network, has_pooler = (
                pretrained(name, whole, "image") if config.image.pretrained else (untrained(whole), True)
            )
            tower = cls.of(network.vision_model if half else network, name, has_pooler)
        return tower._at(config.data.image_size, config.image.pooling, {}, name)

    @classmethod
    def of(cls, network: Any, name: str, has_pooler: bool = True) -> Self:
        """The tower of a loaded network, with the preprocessing that is published beside `name`."""
        if network.main_input_name != "pixel_values":
            raise InputError(f"image.name is {name}, which is a {network.config.model_type} and takes no images.")
        about = {"architecture": network.config.model_type, "options": {}, "has_pooler": has_pooler}
        return cls(
            network, about | cls._preprocessing(name, network.config) | {"transformers": network.config.to_dict()}
        )

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        with quiet():
            config = with_options(stored_config(description["transformers"]), description["options"], "image.options")
            return cls(untrained(config), description)

    def export(self, folder: Path) -> None:
        with quiet():
            self.backbone.save_pretrained(folder)
        self.processor().save_pretrained(folder)

    def processor(self) -> Any:
        """A transformers image processor that does what this tower's preprocessing does."""
        about, square = self.description, {"height": self.resize.size, "width": self.resize.size}
        kind = _PROCESSORS.get(about["architecture"].removesuffix("_vision_model"), "CLIPImageProcessor")
        return getattr(transformers, kind)(
            size={"shortest_edge": self.resize.short_side} if self.resize.crop else square,
            crop_size=square,
            do_center_crop=bool(self.resize.crop),
            resample=Image.Resampling[about["interpolation"].upper()],
            image_mean=about["mean"],
            image_std=about["std"],
        )

    def checkpoint_activations(self) -> None:
        with explained("image.name", self.description["architecture"], "Turn train.checkpoint_activations off."):
            checkpoint_activations(self.backbone)

    @property
    def prefix_tokens(self) -> int:
        names = {name.rpartition(".")[2] for name, _ in self.backbone.named_parameters()}
        has_class_token = bool(names & {"cls_token", "class_embedding"})
        return has_class_token * (
            1 + ("distillation_token" in names) + getattr(self.backbone.config, "num_register_tokens", 0)
        )

    @property
    def patch_size(self) -> int | None:
        patch = getattr(self.backbone.config, "patch_size", None)
        return patch if isinstance(patch, int) and self._interpolates else None

    @property
    def _interpolates(self) -> bool:
        return "interpolate_pos_encoding" in inspect.signature(self.backbone.forward).parameters

    def pooled(self, pixels: Tensor) -> Tensor:
        output = self.backbone(pixel_values=pixels)
        if self.pooling == "class_and_mean":
            return class_and_mean(output.last_hidden_state, self.prefix_tokens)
        return output.pooler_output.flatten(1) if self.description["has_pooler"] else output.last_hidden_state[:, 0]

    def _resized(self, description: dict[str, Any]) -> Self:
        """Interpolates the position embeddings once, so that neither a step nor an export has to."""
        size, weights, config = description["size"], self.backbone.state_dict(), description["transformers"]
        if size != self.resize.size:
            check_patches(size, getattr(self.backbone.config, "patch_size", None))
        if self._interpolates:
            description = description | {"transformers": config | {"image_size": size}}
        with no_init_weights():  # All are loaded below, and drawing them takes seconds.
            tower = self.restore(description, Path())
        for name, new in tower.backbone.state_dict().items():
            if new.shape != weights[name].shape:
                tokens = torch.zeros(1, *new.shape[-2:])
                weights[name] = self.backbone.embeddings.interpolate_pos_encoding(tokens, size, size).reshape(new.shape)
        tower.backbone.load_state_dict(weights)
        return tower

    @staticmethod
    def _preprocessing(name: str, config: Any) -> dict[str, Any]:
        processor = load_processor(name, config)
        size = dict(processor.size)
        short = size.get("shortest_edge")
        side = getattr(processor, "do_center_crop", False) and dict(processor.crop_size)["height"]
        if share := short and short < 384 and getattr(processor, "crop_pct", None):
            side, short = short, int(short / share)  # ConvNeXt's processor, which ResNets use too.
        normalises = getattr(processor, "do_normalize", True)
        return {
            "size": side or short or size["height"],
            "crop": side / short if side and short else None,
            "interpolation": Image.Resampling(int(processor.resample)).name.lower(),
            "resizer": "transformers",
            "mean": list(processor.image_mean) if normalises else [0.0] * 3,
            "std": list(processor.image_std) if normalises else [1.0] * 3,
        }


def load_processor(name: str, config: Any) -> Any:
    files = ("preprocessor_config.json", "processor_config.json")
    place = layout_of(name).holder(*files)
    if any(place.read(file, "image.name") for file in files):
        return AutoImageProcessor.from_pretrained(**place.locate(), trust_remote_code=False)
    kind = _PROCESSORS.get(config.model_type.removesuffix("_vision_model"), "ViTImageProcessor")
    log.warning(f"{name} has no preprocessor_config.json, so images are prepared as {kind} does by default.")
    processor, side = getattr(transformers, kind), getattr(config, "image_size", 224)
    square = {"height": side, "width": side}
    return processor(size={"shortest_edge": side} if kind == "CLIPImageProcessor" else square, crop_size=square)
