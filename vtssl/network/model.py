"""`Model`: a `Network` with the methods that its users call."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vtssl.data.images.decoding import ImageInput, decode
from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.errors import InputError, checks_arguments
from vtssl.inference.classification import classify_images
from vtssl.inference.embedder import Encoder
from vtssl.inference.extraction import Extracted, extract, extract_texts, in_order
from vtssl.inference.gallery import Images, open_gallery
from vtssl.inference.search import search_images
from vtssl.network.embedder import TorchEmbedder, captioner_of, encoder_of
from vtssl.network.network import Network
from vtssl.network.towers.base import AT_ONCE
from vtssl.network.towers.tokenizer import Tokenizer


class Model(Network):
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
        encoder = encoder_of(self, "image")._replace(at_once=_checked(batch_size))
        return self._joined("image", list(extract(encoder, map(_loaded, _several(images)))), projected)

    @checks_arguments
    def encode_texts(self, texts: Iterable[str], projected: bool = False, batch_size: int = AT_ONCE["text"]) -> Tensor:
        """The features of texts, as (n, d). `projected` is as in `encode_images`."""
        encoder = encoder_of(self, "text")._replace(at_once=_checked(batch_size))
        return self._joined("text", list(extract_texts(encoder, _texts(texts))), projected)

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
    def search(
        self, query: str | None = None, images: Images | None = None, top: int = 10, *, like: ImageInput | None = None
    ) -> list[dict[str, Any]]:
        """The `top` images that best match the text `query` or the image `like`: each `image` and `score`, best first.

        `images` is a folder, a manifest or another source, or a list of paths and PIL images. Their embeddings are
        cached on disk, so a later search encodes only those that are new or changed.
        """
        gallery = open_gallery(images)
        return gallery.results(search_images(self.embedder(), gallery, query, like, top))

    @checks_arguments
    def predict(
        self,
        images: Images,
        classes: Iterable[str] | None = None,
        *,
        allow_none: bool = False,
        multi_label: bool = False,
    ) -> list[dict[str, Any]]:
        """Each `image` with its best `label`, that label's `score`, and the `scores` of all classes.

        It goes by the names in `classes`, or else by the model's own classifier, or else by the run's linear probe.
        With `allow_none`, `label` is None for an image of no class. With `multi_label`, or if the training images had
        several labels, `labels` lists every class that fits. `images` is as in `search`.
        """
        return list(classify_images(self.embedder(), open_gallery(images), classes, None, allow_none, multi_label))

    @checks_arguments
    def caption(self, images: Images) -> list[dict[str, Any]]:
        """Each `image` with the `caption` that the model's decoder writes for it. `images` is as in `search`."""
        return open_gallery(images).captions(self.captioner())

    def embedder(self) -> TorchEmbedder:
        return TorchEmbedder(self, self.probe_file)

    def captioner(self) -> Encoder:
        return captioner_of(self)

    def _joined(self, side: str, blocks: list[Extracted], projected: bool) -> Tensor:
        count, width = sum(len(rows) for rows, _ in blocks), self.tower(side).width if self.origin else self.width
        z = torch.from_numpy(in_order(blocks, count)) if count else torch.empty(0, width)
        return self.project(z, side) if projected else z


def _preprocess(transform: Any, normalize: Any, device: torch.device, images: Iterable[ImageInput]) -> Tensor:
    return normalize(torch.stack([transform(image) for image in _several(images)]).to(device))


def _tokenize(tokenizer: Tokenizer, device: torch.device | str, texts: Iterable[str]) -> dict[str, Tensor]:
    return {name: rows.to(device) for name, rows in tokenizer(_texts(texts)).items()}


def _several(items: Any) -> Iterable[Any]:
    """The items as an iterable. One path or text counts as a list of one, not as its characters."""
    return [items] if isinstance(items, str | os.PathLike | Image.Image) else items


def _texts(texts: Iterable[str]) -> list[str]:
    texts = list(_several(texts))
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Text {index} is {text!r}, which is not a string.")
    return texts


def _loaded(image: ImageInput) -> ImageInput:
    """Decodes a PIL image now. Pillow reads an opened file lazily, which is not safe from two threads."""
    return decode(image) if isinstance(image, Image.Image) else image


def _checked(batch_size: int) -> int:
    if batch_size < 1:
        raise InputError(f"batch_size is {batch_size}, but must be at least 1.")
    return batch_size
