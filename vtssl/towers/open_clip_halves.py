"""The two halves of an open_clip model as towers, without their projections."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.devices import send
from vtssl.errors import InputError, needs_extra
from vtssl.files import write_json
from vtssl.settings.config import Config
from vtssl.towers.base import Tower
from vtssl.towers.hub import explained, read_config, without_scheme
from vtssl.towers.image import ImageTower
from vtssl.towers.networks import quiet
from vtssl.towers.text import TextTower
from vtssl.towers.tokenizer import Counts, Tokenizer, encodable

CONFIG = "open_clip_config.json"

# Where each kind of half keeps its last linear map. In the others, such as a ResNet's, it is part of the pooling.
_PROJECTIONS = {
    "image": ("visual.proj", "visual.head.proj"),
    "text": ("text_projection", "text.text_projection", "text.proj"),
}


def is_open_clip(key: str, name: str) -> bool:
    """Many repositories hold a transformers model too, which is preferred unless the name has open_clip's prefix."""
    both = name == without_scheme(name) and "model_type" in (read_config(key, name, "config.json") or {})
    return not both and bool(read_config(key, name, CONFIG))


def load_whole(key: str, name: str) -> tuple[Any, Any, dict[str, Any]]:
    """A published model, its tokenizer and its configuration."""
    with needs_extra("open_clip"):
        import open_clip
    source = (
        f"local-dir:{without_scheme(name)}" if Path(without_scheme(name)).is_dir() else f"hf-hub:{without_scheme(name)}"
    )
    with explained(key, name, "Check that open_clip itself can load it."), quiet():
        model = open_clip.create_model(source, require_pretrained=True, pretrained_text=False)
        return model, open_clip.get_tokenizer(source), read_config(key, name, CONFIG)


def untrained_whole(config: dict[str, Any]) -> Any:
    with needs_extra("open_clip"):
        import open_clip
    with tempfile.TemporaryDirectory() as folder, quiet():
        write_json(Path(folder, CONFIG), config)
        return open_clip.create_model(f"local-dir:{folder}", load_weights=False, pretrained_text=False)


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
    @classmethod
    def recognises(cls, config: Config) -> bool:
        return is_open_clip("image.name", config.image.name)

    @classmethod
    def stored_as(cls, description: dict[str, Any], folder: Path) -> bool:
        return "open_clip" in description

    @classmethod
    def build(cls, config: Config, captions: Iterable[str] = ()) -> Self:
        model, _, published = load_whole("image.name", config.image.name)
        model = model if config.image.pretrained else untrained_whole(published)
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
        take_projection(model := untrained_whole(description["open_clip"]), "image")
        return cls(model.visual, description)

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

    def __call__(self, texts: Sequence[str]) -> dict[str, Tensor]:
        return {"input_ids": self.inner(list(map(encodable, texts)))}

    def count(self, texts: Sequence[str]) -> Counts:
        longer = self.inner(list(map(encodable, texts)), context_length=self.max_length + 1)
        return Counts(len(texts), cut=int((longer[:, :-1] != self(texts)["input_ids"]).any(dim=1).sum()))

    def knows(self, word: str) -> bool:
        return True


class OpenClipTextTower(TextTower):
    """Its backbone is the whole model without the image half, since open_clip's CLIP has no separate text module."""

    library = None

    def __init__(self, model: Any, tokenizer: Any, published: dict[str, Any]) -> None:
        Tower.__init__(self)
        model.visual = model.logit_scale = model.logit_bias = None
        self.backbone, self.tokenizer, self.published = model, _OpenClipTokenizer(tokenizer), published
        self._measure()

    @classmethod
    def recognises(cls, config: Config) -> bool:
        return is_open_clip("text.name", config.text.name)

    @classmethod
    def stored_as(cls, description: dict[str, Any], folder: Path) -> bool:
        return "open_clip" in description

    @classmethod
    def build(cls, config: Config, captions: Iterable[str]) -> Self:
        model, tokenizer, published = load_whole("text.name", config.text.name)
        model = model if config.text.pretrained else untrained_whole(published)
        take_projection(model, "text")
        return cls(model, tokenizer, published)

    @classmethod
    def build_tokenizer(cls, config: Config, captions: Iterable[str]) -> Tokenizer:
        return cls.build(config, captions).tokenizer

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        take_projection(model := untrained_whole(description["open_clip"]), "text")
        import open_clip

        return cls(model, open_clip.get_tokenizer(f"local-dir:{folder}"), description["open_clip"])

    def restarted(self, config: Config) -> Self:
        return self

    def describe(self, folder: Path) -> dict[str, Any]:
        write_json(folder / CONFIG, self.published)
        if hasattr(self.tokenizer.inner, "save_pretrained"):
            self.tokenizer.inner.save_pretrained(folder)
        return {"open_clip": self.published}

    def identity(self) -> list[object]:
        return [self.published, self.tokenizer(["Ünïcode and CASE"])["input_ids"].tolist()]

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
        return self.backbone.encode_text(send(tokens["input_ids"], device))
