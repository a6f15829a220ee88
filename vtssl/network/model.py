"""`Model`: a `Network` with the methods that its users call."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vtssl.data.images.decoding import ImageInput
from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.errors import checks_arguments
from vtssl.inference.embedder import Encoder
from vtssl.inference.extraction import Extracted, in_order
from vtssl.inference.gallery import Images, open_gallery
from vtssl.inference.methods import Methods, checked_texts, several
from vtssl.network.embedder import TorchEmbedder, captioner_of
from vtssl.network.network import Network
from vtssl.network.towers.base import AT_ONCE
from vtssl.network.towers.tokenizer import Tokenizer


class Model(Network, Methods):
    """What `vtssl.load` returns: an `nn.Module` that encodes, searches, classifies and captions.

    Call it for features with gradients. The other methods work in eval mode and return float32 on the CPU.
    """

    step = 0
    """The training step at which the model was saved."""
    probe_file: Path | None = None
    trained_on: TrainedOn = NOTHING

    @property
    def classes(self) -> list[str]:
        """The class names of the model's own classifier, in the order of the columns that `classify` returns."""
        return (self.fitted_classifier or self.classifier).classes

    @property
    def transform(self) -> Callable[[ImageInput], Tensor]:
        """Turns one path or PIL image into uint8 pixels on the CPU. It pickles without the weights."""
        return self.needed_image_tower().resize.whole

    @property
    def tokenizer(self) -> Callable[[Iterable[str]], dict[str, Tensor]]:
        """Turns texts into token ids and their attention mask, on the CPU. It pickles without the weights."""
        return partial(_tokenize, self.needed_text_tower().tokenizer, "cpu")

    @property
    def preprocess(self) -> Callable[[Iterable[ImageInput]], Tensor]:
        """Turns images into the input of `image_tower`: resized and normalised, on the model's device."""
        return partial(_preprocess, self.transform, self.needed_image_tower().normalize, self.device)

    @property
    def tokenize(self) -> Callable[[Iterable[str]], dict[str, Tensor]]:
        """Turns texts into the input of `text_tower`, on the model's device."""
        return partial(_tokenize, self.needed_text_tower().tokenizer, self.device)

    @checks_arguments
    def encode_images(
        self, images: Iterable[ImageInput], projected: bool = False, batch_size: int = AT_ONCE["image"]
    ) -> Tensor:
        """The features of paths or PIL images, as (n, d).

        `projected` gives unit-length embeddings in the space that images and texts share. Use those to compare the two.
        """
        return self._joined("image", self._extracted("image", images, batch_size), projected)

    @checks_arguments
    def encode_texts(self, texts: Iterable[str], projected: bool = False, batch_size: int = AT_ONCE["text"]) -> Tensor:
        """The features of texts, as (n, d). `projected` is as in `encode_images`."""
        return self._joined("text", self._extracted("text", texts, batch_size), projected)

    @checks_arguments
    def similarity(self, images: Iterable[ImageInput], texts: Iterable[str], logits: bool = False) -> Tensor:
        """The cosine of each image with each text in their shared space, as (images, texts).

        `logits` divides them by the temperature and adds the bias if there is one, as CLIP and SigLIP do.
        """
        s = self.encode_texts(texts, projected=True)
        cosines = self.encode_images(images, projected=True) @ s.T
        return self.logits(cosines) if logits else cosines

    def classify(self, z: Tensor) -> Tensor:
        """A classifier's probabilities (n, classes), for features that were encoded without `projected`."""
        if self.fitted_classifier:
            return torch.from_numpy(self.fitted_classifier.probe().probabilities(z.detach().float().cpu().numpy()))
        head = self.classifier
        with self.inferring():
            logits = head.linear(z.to(self.log_temperature)).float().cpu()
        return logits.softmax(dim=1) if head.exclusive else logits.sigmoid()

    @checks_arguments
    def caption(self, images: Images) -> list[dict[str, Any]]:
        """Each `image` with the `caption` that the model's decoder writes for it. `images` is as in `search`."""
        return open_gallery(images).captions(self.captioner())

    def embedder(self) -> TorchEmbedder:
        return TorchEmbedder(self, self.probe_file)

    def captioner(self) -> Encoder:
        return captioner_of(self)

    def _joined(self, side: str, blocks: list[Extracted], projected: bool) -> Tensor:
        count, width = sum(len(rows) for rows, _ in blocks), self.features_width(side)
        z = torch.from_numpy(in_order(blocks, count)) if count else torch.empty(0, width)
        return self.project(z, side) if projected else z


def _preprocess(transform: Any, normalize: Any, device: torch.device, images: Iterable[ImageInput]) -> Tensor:
    return normalize(torch.stack([transform(image) for image in several(images)]).to(device))


def _tokenize(tokenizer: Tokenizer, device: torch.device | str, texts: Iterable[str]) -> dict[str, Tensor]:
    return {name: rows.to(device) for name, rows in tokenizer(checked_texts(texts)).items()}
