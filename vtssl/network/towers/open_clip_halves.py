"""The two halves of an open_clip model as towers, without their projections."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.errors import InputError
from vtssl.formats.files import write_json
from vtssl.network.towers.base import Tower
from vtssl.network.towers.hub import explained
from vtssl.network.towers.image import ImageTower, class_and_mean
from vtssl.network.towers.open_clip_checkpoints import CONFIG
from vtssl.network.towers.open_clip_models import (
    TEXT_MODEL,
    is_open_clip,
    load_whole,
    text_model_of,
    tokenizer_of,
    untrained_whole,
)
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.timm_model import timm_prefix_tokens
from vtssl.network.towers.tokenizer import Counts, Tokenizer, encodable
from vtssl.runtime.devices import send
from vtssl.settings.config import Config

# Where each kind of half keeps its last linear map. In the others, such as a ResNet's, it is part of the pooling.
_PROJECTIONS = {
    "image": ("visual.proj", "visual.head.proj"),
    "text": ("text_projection", "text.text_projection", "text.proj"),
}


def projection_path(model: Any, side: str) -> str | None:
    parts = dict(model.named_parameters()) | {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    return next((path for path in _PROJECTIONS[side] if path in parts), None)


def take_projection(model: Any, side: str) -> dict[str, Tensor]:
    """Takes a side's projection out of the model, and returns its weights as those of an nn.Linear."""
    if (path := projection_path(model, side)) is None:
        return {}
    owner, name = model.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]
    part = getattr(owner, name)
    setattr(owner, name, nn.Identity() if isinstance(part, nn.Linear) and name == "proj" else None)
    return part.state_dict() if isinstance(part, nn.Linear) else {"weight": part.detach().T}


class OpenClipImageTower(ImageTower):
    stored_key = "open_clip"

    def __init__(self, backbone: Any, description: dict[str, Any]) -> None:
        backbone.output_tokens = False  # A CoCa's would give its decoder's input too.
        super().__init__(backbone, description)

    @classmethod
    def recognises(cls, config: Config) -> bool:
        return is_open_clip("image.name", config.image.name)

    @classmethod
    def build(cls, config: Config, captions: Iterable[str] = ()) -> Self:
        model, published = load_whole("image.name", config.image.name)
        model = model if config.image.pretrained else untrained_whole(published, None)
        take_projection(model, "image")
        return cls.of(model, published)._at(config.data.image_size, config.image.pooling, {}, config.image.name)

    @classmethod
    def of(cls, model: Any, published: dict[str, Any]) -> Self:
        own = model.visual.preprocess_cfg
        sizes = {own["size"]} if isinstance(own["size"], int) else set(own["size"])
        if len(sizes) > 1 or own["resize_mode"] == "longest":
            raise InputError("vtssl takes the open_clip models that crop or squash images to a square, and this pads.")
        about = {"architecture": "open_clip", "options": {}, "size": sizes.pop(), "open_clip": published}
        about |= {"crop": 1.0 if own["resize_mode"] == "shortest" else None, "interpolation": own["interpolation"]}
        return cls(model.visual, about | {"mean": list(own["mean"]), "std": list(own["std"])})

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        take_projection(model := untrained_whole(description["open_clip"], None), "image")
        return cls(model.visual, description)

    @property
    def prefix_tokens(self) -> int:
        if hasattr(self.backbone, "trunk"):
            return timm_prefix_tokens(self.backbone.trunk)
        return int(hasattr(self.backbone, "class_embedding"))

    def pooled(self, pixels: Tensor) -> Tensor:
        if self.pooling != "class_and_mean":
            return self.backbone(pixels)
        if hasattr(self.backbone, "trunk"):
            return class_and_mean(self.backbone.trunk.forward_features(pixels), self.prefix_tokens)
        options = {"intermediates_only": True, "output_fmt": "NLC", "output_extra_tokens": True}
        last = self.backbone.forward_intermediates(pixels, indices=1, **options)
        return class_and_mean(torch.cat([*last["image_intermediates_prefix"], *last["image_intermediates"]], dim=1), 1)

    def _resized(self, description: dict[str, Any]) -> Self:
        if description["size"] != self.resize.size:
            raise InputError(
                f"vtssl runs an open_clip model at its own size. Set --data.image_size {self.resize.size}."
            )
        return super()._resized(description)


class _OpenClipTokenizer(Tokenizer):
    """open_clip's tokenizers pad to a fixed length, and give no mask."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.max_length = inner, inner.context_length
        if hasattr(inner, "tokenizer"):
            inner.tokenizer.split_special_tokens = True  # "</s>" in a caption is those four characters.

    def __call__(self, texts: Sequence[str]) -> dict[str, Tensor]:
        return {"input_ids": self.inner(list(map(encodable, texts)))}

    def count(self, texts: Sequence[str]) -> Counts:
        longer = self.inner(list(map(encodable, texts)), context_length=self.max_length + 1)
        return Counts(len(texts), cut=int((longer[:, :-1] != self(texts)["input_ids"]).any(dim=1).sum()))

    def knows(self, word: str) -> bool:
        return True


class OpenClipTextTower(TextTower):
    """Its backbone is the whole model without the image half, since open_clip's CLIP has no separate text module."""

    library, stored_key = None, "open_clip"

    def __init__(self, model: Any, tokenizer: Any, published: dict[str, Any]) -> None:
        Tower.__init__(self)
        model.visual = model.logit_scale = model.logit_bias = None
        self.backbone, self.tokenizer, self.published = model, _OpenClipTokenizer(tokenizer), published
        self._measure()

    @classmethod
    def recognises(cls, config: Config) -> bool:
        return is_open_clip("text.name", config.text.name)

    @classmethod
    def build(cls, config: Config, captions: Iterable[str]) -> Self:
        model, published = load_whole("text.name", name := config.text.name)
        model = model if config.text.pretrained else untrained_whole(published, text_model_of(name, published))
        take_projection(model, "text")
        with explained("text.name", name, "Check that open_clip itself can load it."):
            return cls(model, tokenizer_of(name, published), published)

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        published = description["open_clip"]
        take_projection(model := untrained_whole(published, text_model_of(str(folder), published)), "text")
        return cls(model, tokenizer_of(str(folder), published), published)

    @property
    def text_model(self) -> Any:
        """The configuration of a half that comes from transformers, or None."""
        return getattr(getattr(self.backbone, "text", None), "config", None)

    def restarted(self, config: Config) -> Self:
        return self

    def describe(self, folder: Path) -> dict[str, Any]:
        write_json(folder / CONFIG, self.published)
        if hasattr(self.tokenizer.inner, "save_pretrained"):
            self.tokenizer.inner.save_pretrained(folder)
        if self.text_model:
            self.text_model.save_pretrained(folder / TEXT_MODEL)
        return {"open_clip": self.published}

    def identity(self) -> list[object]:
        sample = self.tokenizer(["Ünïcode and CASE"])["input_ids"].tolist()
        return [self.published, sample, *([self.text_model.to_json_string()] if self.text_model else [])]

    def checkpoint_activations(self) -> None:
        if hasattr(self.backbone, "text"):
            self.backbone.text.set_grad_checkpointing()
        else:
            self.backbone.transformer.set_grad_checkpointing()

    def compile_trained_part(self) -> None:
        if self.trunk:
            super().compile_trained_part()
        else:
            self.backbone.encode_text = torch.compile(self.backbone.encode_text)

    def forward(self, tokens: Mapping[str, Tensor]) -> Tensor:
        device = next(self.parameters()).device
        return self.backbone.encode_text(send(tokens["input_ids"], device), normalize=False)
