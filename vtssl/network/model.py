"""The model that `vtssl.load` returns: its parts, and how it encodes images and texts."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.network.published import Parts, read_published
from vtssl.console import log
from vtssl.data.images.decoding import ImageInput, decode
from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.runtime.devices import choose_device
from vtssl.errors import InputError, checks_arguments, first_line, unknown
from vtssl.network.heads.caption_decoder import CaptionDecoder
from vtssl.network.heads.classifier import Classifier
from vtssl.network.heads.image_decoder import ImageDecoder
from vtssl.network.heads.predictor import Predictor
from vtssl.network.heads.projection import HEADS, published_head
from vtssl.inference.captioning import caption_images
from vtssl.inference.classification import classify_images
from vtssl.inference.gallery import Images, open_gallery
from vtssl.inference.search import search_images
from vtssl.runtime.kernels.onednn import fastest_kernel
from vtssl.runtime.kernels.precision import computing_in, gpu_kernels
from vtssl.network.files import begin_saving, restore_model
from vtssl.storage.runs import MODEL_DESCRIPTION, Run
from vtssl.settings.sections import Head
from vtssl.registry import TOWERS
from vtssl.threads import batched, in_threads
from vtssl.network.towers.base import AT_ONCE, Tower
from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.modes import evaluating
from vtssl.network.towers.text import TextTower


class Model(nn.Module):
    """The towers and their heads. Z_X = image_tower(X), Z_S = text_map(text_tower(S)), and G is `head`.

    If S is an image, it goes through the image tower too. A tower that trains alone has a predictor and no map. A
    model that began as a CLIP or a SigLIP has an `origin`, no map, and that model's own projection for each side.
    """

    def __init__(
        self, towers: Mapping[str, Any], head: Head, temperature: float = 1, origin: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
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
        self.decoder: ImageDecoder | None = None
        self.caption_decoder: CaptionDecoder | None = None
        # The predictor. Saved weights fix the name of this attribute.
        self.task: Predictor | None = None
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.logit_bias: nn.Parameter | None = None
        self.head_settings, self.origin = head, origin
        self.probe_file: Path | None = None
        self.step, self.trained_on = 0, NOTHING
        """The step at which a loaded model was saved, and what its weights have trained on."""

    @classmethod
    def of(cls, parts: Parts) -> Self:
        """The model that computes what a published one does."""
        kept = {side: weights for side, weights in parts.projections.items() if weights}
        dim = len(kept["text"]["weight"]) if "text" in kept else parts.towers["text"].width
        origin = parts.origin | {"projections": {side: {"bias": "bias" in weights} for side, weights in kept.items()}}
        model = cls(parts.towers, Head("linear", dim, shared=False), math.exp(-parts.logit_scale), origin)
        for side, weights in kept.items():
            model.projection(side).load_state_dict(weights)
        if parts.logit_bias is not None:
            model.add_logit_bias(parts.logit_bias)
        return model

    def parts(self) -> Parts:
        """The reverse of `of`."""
        projections = {side: self.projection(side).state_dict() for side in self.towers()}
        bias = None if self.logit_bias is None else self.logit_bias.item()
        kept = {side: weights for side, weights in projections.items() if weights}
        return Parts(self.towers(), kept, -self.log_temperature.item(), bias, self.origin or {})

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            known = [*vars(Model), *vars(self), *vars(self).get("_modules", ())]
            raise unknown("The model has no attribute", name, known) from None

    def add_decoder(self) -> None:
        tower = self.needed_image_tower()
        self.decoder = ImageDecoder(self.width, len(tower.mean), tower.resize.size)

    def add_logit_bias(self, value: float) -> None:
        self.logit_bias = nn.Parameter(torch.tensor(value, dtype=self.log_temperature.dtype, device=self.device))

    def take_heads(self, other: "Model") -> None:
        """Copies each part of `other` but its towers, where this model has the same part."""
        for name in ("text_map", "head", "text_head", "decoder", "task"):
            own, theirs = getattr(self, name), getattr(other, name)
            if own is not None and theirs is not None and _layout(own) == _layout(theirs):
                own.load_state_dict(theirs.state_dict())
        if other.logit_bias is not None and self.task is None:
            self.add_logit_bias(other.logit_bias.item())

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

    @property
    def classes(self) -> list[str]:
        """The class names of a fine-tuned model, in the order of the columns that `classify` returns."""
        return self.classifier.classes

    @property
    def device(self) -> torch.device:
        return self.log_temperature.device

    def represent(self, modality: str, inputs: Any) -> Tensor:
        """The features Z of a batch of a tower's inputs, with gradients."""
        features = self.tower(modality).features(inputs)
        return self.text_map(features) if modality == "text" else features

    def tower(self, modality: str) -> Tower:
        if modality not in TOWERS:
            raise unknown("There is no modality", modality, TOWERS)
        return self.needed_text_tower() if modality == "text" else self.needed_image_tower()

    def projection(self, modality: str) -> nn.Module:
        """The head G of one side. Both sides have the same, unless head.shared is false."""
        return self.head if self.text_head is None or self.tower(modality) is self.image_tower else self.text_head

    def towers(self) -> dict[str, Tower]:
        """The towers that the model has, under "image" and "text"."""
        both: dict[str, Tower | None] = {"image": self.image_tower, "text": self.text_tower}
        return {name: tower for name, tower in both.items() if tower}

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

    def preprocess(self, images: Iterable[ImageInput]) -> Tensor:
        """The input of `image_tower`: whole images, resized and normalised, on the model's device."""
        pixels = torch.stack([self.needed_image_tower().resize.whole(image) for image in _several(images)])
        return self.needed_image_tower().normalize(pixels.to(self.device))

    def tokenize(self, texts: Iterable[str]) -> dict[str, Tensor]:
        """The input of `text_tower`: token ids and their attention mask, on the model's device."""
        tokens = self.needed_text_tower().tokenizer(_texts(texts))
        return {name: rows.to(self.device) for name, rows in tokens.items()}

    @checks_arguments
    def encode_images(
        self, images: Iterable[ImageInput], projected: bool = False, batch_size: int = AT_ONCE["image"]
    ) -> Tensor:
        """The features Z_X of paths or PIL images, as float32 (n, d) on the CPU.

        `projected` gives unit-length embeddings in the space that images and texts share. Use those to compare the two.
        """
        resize = self.needed_image_tower().resize
        pixels = in_threads(resize.whole, map(_loaded, _several(images)), ahead=_checked(batch_size))
        batches = (torch.stack(batch).to(self.device) for batch in batched(pixels, batch_size))
        return self.encode("image", batches, projected)

    @checks_arguments
    def encode_texts(self, texts: Iterable[str], projected: bool = False, batch_size: int = AT_ONCE["text"]) -> Tensor:
        """The features Z_S of texts, as float32 (n, d) on the CPU. `projected` is as in `encode_images`."""
        texts = _texts(texts)
        # Texts of like length go together, so that little of a batch is padding.
        order = torch.tensor([len(text) for text in texts]).argsort(stable=True)
        batches = batched((texts[index] for index in order.tolist()), _checked(batch_size))
        return self.encode("text", map(self.needed_text_tower().tokenizer, batches), projected)[order.argsort()]

    @checks_arguments
    def similarity(self, images: Iterable[ImageInput], texts: Iterable[str], logits: bool = False) -> Tensor:
        """The cosine of each image with each text in their shared space, as (images, texts).

        `logits` divides them by the temperature and adds the bias if there is one, as CLIP and SigLIP do.
        """
        s = self.encode_texts(texts, projected=True)
        cosines = self.encode_images(images, projected=True) @ s.T
        return self.logits(cosines) if logits else cosines

    def logits(self, cosines: Tensor) -> Tensor:
        bias = 0 if self.logit_bias is None else self.logit_bias.item()
        return cosines * math.exp(-self.log_temperature.item()) + bias

    def project(self, z: Tensor, modality: str | None = None) -> Tensor:
        """Turns features that were encoded without `projected` into unit-length embeddings in the shared space."""
        if modality is None and self.text_head is not None:
            raise InputError('This model projects images and texts differently. Add modality="image" or "text".')
        with self.inferring():
            return F.normalize(self.projection(modality or "image")(z.to(self.log_temperature)), dim=1).float().cpu()

    def classify(self, z: Tensor) -> Tensor:
        """A fine-tuned model's probabilities (n, classes), for features that were encoded without `projected`."""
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
        return gallery.results(search_images(self, gallery, query, like, top))

    @checks_arguments
    def predict(self, images: Images, classes: Iterable[str] | None = None) -> list[dict[str, Any]]:
        """Each `image` with its best `label`, that label's `score`, and the `scores` of all classes.

        It goes by the names in `classes`, or else by the fine-tuned layer, or else by the run's linear probe. If an
        image may have several labels, `labels` lists those above 0.5. `images` is as in `search`.
        """
        return list(classify_images(self, open_gallery(images), classes))

    @checks_arguments
    def caption(self, images: Images) -> list[dict[str, Any]]:
        """Each `image` with the `caption` that the model's decoder writes for it. `images` is as in `search`."""
        return list(caption_images(self, open_gallery(images)))

    def encode(self, modality: str, batches: Iterable[Any], projected: bool = False, precision: str = "fp32") -> Tensor:
        """The features of batches of a tower's inputs, as one float32 matrix on the CPU."""
        with self.inferring(precision):
            parts = [self.represent(modality, inputs).float().cpu() for inputs in batches]
        z = torch.cat(parts) if parts else torch.empty(0, self.tower(modality).width if self.origin else self.width)
        return self.project(z, modality) if projected else z

    @contextmanager
    def inferring(self, precision: str = "fp32") -> Iterator[None]:
        """Eval mode with no gradients, so that a row's features do not depend on its batch or the caller's state."""
        with evaluating(self), computing_in(precision, self.device), gpu_kernels(precision), fastest_kernel(self):
            yield

    def save(self, folder: Path, step: int) -> None:
        begin_saving(self, folder, step)()

    @classmethod
    def restore(cls, folder: Path) -> Self:
        return restore_model(cls, folder)


@checks_arguments
def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Model:
    """A model in eval mode: that of a run, or a CLIP, SigLIP or open_clip model by its hub name or folder.

    A run is given by its folder, by its model/ alone, or by a checkpoint. `device` is any of torch's, or "auto".
    """
    run, device = Run.at(path), choose_device("auto") if device == "auto" else device
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device} cannot be used ({first_line(error)}).") from None
    for folder in (run.model, run.path):
        if (folder / MODEL_DESCRIPTION).exists():
            model = Model.restore(folder).to(device).eval()
            if folder == run.model and run.description.exists() and not run.is_finished:
                log.warning(f"The run in {path} has not finished, so this is its model of step {model.step}.")
            model.probe_file = run.probe
            return model
    if (published := run.published()) and run.description.exists():
        model = load(published, device)
        model.probe_file = run.probe
        return model
    if published:
        with torch.random.fork_rng(devices=[]):
            model = Model.of(read_published(published)).to(device).eval()
        model.trained_on = TrainedOn.read(run.path) or NOTHING  # An export has one.
        return model
    if run.description.exists():
        raise InputError(
            f"The run in {path} has not finished, so it has no model yet. "
            f"Repeat its command to resume it, or load one of the folders in {run.checkpoints}."
        )
    raise run.missing()


def _layout(part: nn.Module) -> list[object]:
    shapes = {name: weights.shape for name, weights in part.state_dict().items()}
    return [type(part), shapes, getattr(part, "classes", None), getattr(part, "exclusive", None)]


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
