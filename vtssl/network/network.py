"""`Network`: the towers and their heads, built whole from one `Description`."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.errors import InputError, unknown
from vtssl.network.heads.caption_decoder import CaptionDecoder
from vtssl.network.heads.classifier import Classifier
from vtssl.network.heads.fitted_classifier import FittedClassifier
from vtssl.network.heads.image_decoder import ImageDecoder
from vtssl.network.heads.predictor import Predictor
from vtssl.network.towers.base import Tower
from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.modes import evaluating
from vtssl.network.towers.text import TextTower
from vtssl.registry import TOWERS
from vtssl.runtime.kernels.onednn import fastest_kernel
from vtssl.runtime.kernels.precision import computing_in, gpu_kernels
from vtssl.settings.sections import Head


class Description(NamedTuple):
    """What a network is made of. A new run, a published model and model.json each give one."""

    towers: Mapping[str, Any]
    head: Head
    temperature: float = 1
    logit_bias: float | None = None
    origin: dict[str, Any] | None = None
    """For one that began as a CLIP or a SigLIP, or as a student. It has no text map, and a projection for each side."""
    decoder: bool = False
    """Whether it reconstructs images."""
    caption_decoder: Callable[[ImageTower], CaptionDecoder] | None = None
    predictor: Callable[[Any], Predictor] | None = None
    """The head of a tower that trains alone."""
    classifier: dict[str, Any] | None = None
    """The arguments of a `FittedClassifier`."""


class Output(NamedTuple):
    """What a network gives for a batch. The embeddings have unit length. A side that was not given is None."""

    image_features: Tensor | None = None
    text_features: Tensor | None = None
    image_embeddings: Tensor | None = None
    text_embeddings: Tensor | None = None


class Network(nn.Module):
    """The towers and their heads. Z_X = image_tower(X), Z_S = text_map(text_tower(S)), and G is `head`."""

    def __init__(self, description: Description) -> None:
        """The order is fixed: each part draws its weights from the seeded generator. Saved weights fix the names."""
        super().__init__()
        towers, head, origin = description.towers, description.head, description.origin
        self.image_tower: ImageTower | None = towers.get("image")
        self.text_tower: TextTower | None = towers.get("text")
        self.width, both = self.first_tower.width, len(towers) == 2
        self.text_map = nn.Linear(towers["text"].width, self.width) if both and not origin else nn.Identity()

        def new_head(side: str) -> nn.Module:
            if origin:
                return published_head(towers[side].width, head.dim, origin["projections"].get(side))
            return HEADS[head.kind](self.width, head.dim)

        self.head = new_head("image")
        self.text_head = new_head("text") if both and not head.shared else None
        images, bias = towers.get("image"), description.logit_bias
        self.decoder = ImageDecoder(images) if description.decoder else None
        self.caption_decoder = description.caption_decoder(towers["image"]) if description.caption_decoder else None
        self.task = description.predictor(self.first_tower) if description.predictor else None
        self.fitted_classifier = FittedClassifier(**description.classifier) if description.classifier else None
        self.log_temperature = nn.Parameter(torch.tensor(math.log(description.temperature)))
        self.logit_bias = None if bias is None else nn.Parameter(torch.tensor(bias))
        self.head_settings, self.origin = head, origin

    def forward(self, pixels: Tensor | None = None, tokens: Mapping[str, Tensor] | None = None) -> Output:
        """The features and the embeddings of a batch, with gradients.

        Args:
            pixels: Images (n, channels, height, width), stacked from `transform` or as `preprocess` gives them.
            tokens: Texts, as `tokenizer` or `tokenize` gives them. Either side may be on any device, or be left out.

        Returns:
            A named tuple of `image_features`, `text_features`, `image_embeddings` and `text_embeddings`.
        """
        found = {}
        for side, inputs in (("image", None if pixels is None else pixels.to(self.device)), ("text", tokens)):
            if inputs is not None:
                found[f"{side}_features"] = z = self.represent(side, inputs)
                found[f"{side}_embeddings"] = F.normalize(self.projection(side)(z), dim=1)
        return Output(**found)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            own = [name for kind in type(self).__mro__ if kind not in nn.Module.__mro__ for name in vars(kind)]
            known = [*own, *vars(self), *vars(self).get("_modules", ())]
            raise unknown("The model has no attribute", name, known) from None

    @property
    def device(self) -> torch.device:
        return self.log_temperature.device

    @property
    def is_published(self) -> bool:
        """Whether it began as a CLIP, a SigLIP or an open_clip model, and so can be saved as one."""
        return bool(self.origin and "library" in self.origin)

    @property
    def first_tower(self) -> Tower:
        """The tower that encodes X."""
        return self.image_tower or self.needed_text_tower()

    @property
    def predictor(self) -> Predictor:
        assert self.task is not None
        return self.task

    @property
    def classifier(self) -> Classifier:
        if not isinstance(self.task, Classifier):
            raise InputError("This model has no classes. Fine-tune it with --config finetune or finetune-text.")
        return self.task

    def towers(self) -> dict[str, Tower]:
        """The towers that the model has, under "image" and "text"."""
        both: dict[str, Tower | None] = {"image": self.image_tower, "text": self.text_tower}
        return {name: tower for name, tower in both.items() if tower}

    def tower(self, modality: str) -> Tower:
        if modality not in TOWERS:
            raise unknown("There is no modality", modality, TOWERS)
        return self.needed_text_tower() if modality == "text" else self.needed_image_tower()

    def needed_image_tower(self) -> ImageTower:
        if self.image_tower is None:
            raise InputError("This model was trained on texts alone, so it has no image tower.")
        return self.image_tower

    def needed_text_tower(self) -> TextTower:
        if self.text_tower is None:
            raise InputError("This model was trained on images alone, so it has no text tower.")
        return self.text_tower

    def needed_caption_decoder(self) -> CaptionDecoder:
        if self.caption_decoder is None:
            raise InputError(
                "This model has no caption decoder. Train one with --config coco-captioning, or --objective.forward 1."
            )
        return self.caption_decoder

    def features_width(self, modality: str) -> int:
        return self.tower(modality).width if self.origin else self.width

    def represent(self, modality: str, inputs: Any) -> Tensor:
        """The features Z of a batch of a tower's inputs, with gradients."""
        features = self.tower(modality).features(inputs)
        return self.text_map(features) if modality == "text" else features

    def projection(self, modality: str) -> nn.Module:
        """The head G of one side. Both sides have the same, unless head.shared is false."""
        if self.text_head is None:
            return self.head
        self.tower(modality)  # It refuses a mistyped name.
        return self.head if modality == "image" else self.text_head

    def project(self, z: Tensor, modality: str | None = None) -> Tensor:
        """Turns features that were encoded without `projected` into unit-length embeddings in the shared space."""
        if modality is None and self.text_head is not None:
            raise InputError('This model projects images and texts differently. Add modality="image" or "text".')
        with self.inferring():
            return F.normalize(self.projection(modality or "image")(z.to(self.log_temperature)), dim=1).float().cpu()

    def logits(self, cosines: Any) -> Any:
        """Cosines divided by the temperature, plus the bias if there is one."""
        bias = 0 if self.logit_bias is None else self.logit_bias.item()
        return cosines * math.exp(-self.log_temperature.item()) + bias

    @contextmanager
    def inferring(self, precision: str = "fp32") -> Iterator[None]:
        """Eval mode with no gradients, so that a row's features do not depend on its batch or the caller's state."""
        with evaluating(self), computing_in(precision, self.device), gpu_kernels(precision), fastest_kernel(self):
            yield


def _mlp(width: int, dim: int) -> nn.Module:
    hidden, out = nn.Linear(width, width, bias=False), nn.Linear(width, dim, bias=False)
    return nn.Sequential(OrderedDict(hidden=hidden, norm=nn.BatchNorm1d(width), relu=nn.ReLU(), out=out))


HEADS: dict[str, Callable[[int, int], nn.Module]] = {
    "identity": lambda width, dim: nn.Identity(),
    "linear": lambda width, dim: nn.Linear(width, dim, bias=False),
    "mlp": _mlp,
}


def published_head(width: int, dim: int, projection: dict[str, bool] | None) -> nn.Module:
    """One side's projection in a CLIP, a SigLIP or a student. Some have none, such as SigLIP's image side."""
    if projection is None:
        return nn.Identity()
    return _mlp(width, dim) if projection.get("mlp") else nn.Linear(width, dim, bias=projection["bias"])
