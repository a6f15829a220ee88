"""The towers, the map and the heads together: saving, loading and encoding."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.data.images.decoding import ImageInput, decode
from vtssl.data.records import Records
from vtssl.errors import InputError, first_line
from vtssl.files import read_versioned, write_versioned
from vtssl.heads.image_decoder import ImageDecoder
from vtssl.heads.projection import HEADS
from vtssl.kernels.onednn import use_fastest_kernel
from vtssl.kernels.precision import computing_in, gpu_kernels
from vtssl.runs import MODEL_DESCRIPTION, Run
from vtssl.settings.config import Config, is_run
from vtssl.settings.sections import Head
from vtssl.tasks import PAIRS, TASKS
from vtssl.tasks.base import Task
from vtssl.tasks.labels import Labels
from vtssl.threads import batched, in_threads
from vtssl.towers.base import Tower
from vtssl.towers.image import ImageTower
from vtssl.towers.text import TextTower

WEIGHTS = "model.safetensors"
AT_ONCE = {"image": 32, "text": 128}


class Model(nn.Module):
    """Z_X = image_tower(X), Z_S = text_map(text_tower(S)), and G is `head`. An image S shares X's tower.

    A tower that trains alone has a `task`, whose head predicts S, and no map.
    """

    def __init__(
        self,
        image_tower: ImageTower | None,
        text_tower: TextTower | None,
        head: Head,
        decodes: bool,
        temperature: float = 1,
    ) -> None:
        super().__init__()
        self.image_tower = image_tower
        self.text_tower = text_tower
        self.width = self.first_tower.width
        self.text_map = nn.Linear(text_tower.width, self.width) if image_tower and text_tower else nn.Identity()
        self.head = HEADS[head.kind](self.width, head.dim)
        self.decoder = (
            ImageDecoder(self.width, len(image_tower.mean), image_tower.resize.size)
            if decodes and image_tower
            else None
        )
        self.task: Task | None = None
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.head_settings = head

    @classmethod
    def build(cls, config: Config, captions: Iterable[str], records: Records | None = None) -> Self:
        """The starting weights. `captions` are read only to learn a vocabulary, and `records` for their classes."""
        runs = {side: load(settings.name) for side, settings in config.towers.items() if is_run(settings.name)}
        torch.manual_seed(config.seed)
        image_tower = _image_tower(config, runs.get("image")) if "image" in config.towers else None
        text_tower = _text_tower(config, runs.get("text"), captions) if "text" in config.towers else None
        task, objective = PAIRS[config.data.pairs].task, config.objective
        model = cls(image_tower, text_tower, config.head, objective.forward > 0 and not task, objective.temperature)
        if task:
            model.task = task.build(model.first_tower, config, records, next((run.task for run in runs.values()), None))
        use_fastest_kernel(model)
        return model

    @property
    def first_tower(self) -> Tower:
        """The one that reads X."""
        return self.image_tower or self.needed_text_tower()

    @property
    def classes(self) -> list[str]:
        """Of a fine-tuned model, in the order of the columns of `classify`."""
        return self._classifier().classes

    @property
    def device(self) -> torch.device:
        return self.log_temperature.device

    def represent(self, modality: str, inputs: Any) -> Tensor:
        """Z, with gradients. A matrix is not an input, but the tower's own features from a cache."""
        cached = isinstance(inputs, Tensor) and inputs.ndim == 2
        features = inputs if cached else self.tower(modality)(inputs)
        return self.text_map(features) if modality == "text" else features

    def tower(self, modality: str) -> Tower:
        return self.needed_text_tower() if modality == "text" else self.needed_image_tower()

    def towers(self) -> dict[str, Tower]:
        """Those that it has, under the names of their settings."""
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

    def preprocess(self, images: Iterable[ImageInput]) -> Tensor:
        """What `image_tower` takes: whole images, resized and normalised, on the model's device."""
        pixels = torch.stack([self._pixels(image) for image in _several(images)])
        return self.needed_image_tower().normalize(pixels.to(self.device))

    def tokenize(self, texts: Iterable[str]) -> dict[str, Tensor]:
        """What `text_tower` takes, on the model's device."""
        tokens = self.needed_text_tower().tokenizer(_texts(texts))
        return {name: rows.to(self.device) for name, rows in tokens.items()}

    def encode_images(
        self, images: Iterable[ImageInput], projected: bool = False, batch_size: int = AT_ONCE["image"]
    ) -> Tensor:
        """Z_X of paths or PIL images, as float32 (n, d) on the CPU. `projected` gives G(Z_X) at unit length."""
        self.needed_image_tower()
        pixels = in_threads(self._pixels, map(_loaded, _several(images)), ahead=_checked(batch_size))
        batches = (torch.stack(batch).to(self.device) for batch in batched(pixels, batch_size))
        return self.encode("image", batches, projected)

    def encode_texts(self, texts: Iterable[str], projected: bool = False, batch_size: int = AT_ONCE["text"]) -> Tensor:
        """Z_S, as float32 (n, d) on the CPU. `projected` gives G(Z_S) at unit length."""
        texts = _texts(texts)
        # Texts of like length go together, so that little of a batch is padding.
        order = torch.tensor([len(text) for text in texts]).argsort(stable=True)
        batches = batched((texts[index] for index in order.tolist()), _checked(batch_size))
        return self.encode("text", map(self.needed_text_tower().tokenizer, batches), projected)[order.argsort()]

    def project(self, z: Tensor) -> Tensor:
        """G(Z) at unit length, for features that were encoded without `projected`."""
        with self.inferring():
            return F.normalize(self.head(z.to(self.log_temperature)), dim=1).float().cpu()

    def classify(self, z: Tensor) -> Tensor:
        """A fine-tuned model's probabilities (n, classes), for features that were encoded without `projected`."""
        task = self._classifier()
        with self.inferring():
            logits = task.linear(z.to(self.log_temperature)).float().cpu()
        return logits.softmax(dim=1) if task.exclusive else logits.sigmoid()

    def encode(self, modality: str, batches: Iterable[Any], projected: bool = False) -> Tensor:
        """The one feature extractor: batches of a tower's inputs in, rows on the CPU out."""
        with self.inferring():
            parts = [self.represent(modality, inputs).float().cpu() for inputs in batches]
        z = torch.cat(parts) if parts else torch.empty(0, self.width)
        return self.project(z) if projected else z

    def _pixels(self, image: ImageInput) -> Tensor:
        return self.needed_image_tower().resize(decode(image))

    def _classifier(self) -> Labels:
        if not isinstance(self.task, Labels):
            raise InputError("This model has no classes. Fine-tune it with --config finetune or finetune-text.")
        return self.task

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """A row's features must not depend on its batch, even inside a user's training loop."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            with torch.no_grad(), computing_in("fp32", self.device), gpu_kernels("fp32"):
                yield
        finally:
            for module, training in modes:
                module.training = training

    def save(self, folder: Path, step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # Unlike save_file, this takes tied and channels-last weights.
        safetensors.torch.save_model(self, str(folder / WEIGHTS))
        description = {
            "step": step,
            **{name: tower.describe(folder / name) for name, tower in self.towers().items()},
            "decoder": self.decoder is not None,
            "head": asdict(self.head_settings),
            "task": self.task and {"name": self.task.name, "arguments": self.task.arguments()},
        }
        write_versioned(folder / MODEL_DESCRIPTION, description)

    @classmethod
    def restore(cls, folder: Path) -> Self:
        description = read_versioned(folder / MODEL_DESCRIPTION)
        try:
            # Building draws weights that are then replaced, which should not move the caller's generator.
            with torch.random.fork_rng(devices=[]):
                image_tower = ImageTower.restore(description["image"]) if "image" in description else None
                text_tower = TextTower.restore(description["text"], folder / "text") if "text" in description else None
                model = cls(image_tower, text_tower, Head(**description["head"]), description["decoder"])
                if task := description.get("task"):
                    model.task = TASKS[task["name"]](model.first_tower, **task["arguments"])
            use_fastest_kernel(model)
            safetensors.torch.load_model(model, folder / WEIGHTS)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # tokenizers raises a bare Exception.
            raise InputError(f"The model in {folder} is damaged ({first_line(error)}). Copy it again.") from None
        return model


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Model:
    """The model of a run, in eval mode. `path` is a run folder, its model/ alone, or a checkpoint."""
    run = Run(Path(path).expanduser())
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device} cannot be used ({first_line(error)}).") from None
    for folder in (run.model, run.path):
        if (folder / MODEL_DESCRIPTION).exists():
            return Model.restore(folder).to(device).eval()
    if run.description.exists():
        raise InputError(
            f"The run in {path} has not finished, so it has no model yet. "
            f"Repeat its command to resume it, or load one of the folders in {run.checkpoints}."
        )
    raise run.missing()


def _image_tower(config: Config, run: Model | None) -> ImageTower:
    if run is None:
        return ImageTower.build(config.image, config.data.image_size)
    if run.image_tower is None:
        raise InputError(f"image.name is {config.image.name}, a run that has no image tower.")
    return run.image_tower.restarted(config.image, config.data.image_size)


def _text_tower(config: Config, run: Model | None, captions: Iterable[str]) -> TextTower:
    if run is None:
        return TextTower.build(config.text, captions)
    if run.text_tower is None:
        raise InputError(f"text.name is {config.text.name}, a run that has no text tower.")
    return run.text_tower.restarted(config.text)


def _several(items: Any) -> Iterable[Any]:
    """One path or text counts as a list of one, not as its characters."""
    return [items] if isinstance(items, str | os.PathLike | Image.Image) else items


def _texts(texts: Iterable[str]) -> list[str]:
    texts = list(_several(texts))
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Text {index} is {text!r}, which is not a string.")
    return texts


def _loaded(image: ImageInput) -> ImageInput:
    """Pillow reads an opened file lazily, which is not safe from two threads."""
    return decode(image) if isinstance(image, Image.Image) else image


def _checked(batch_size: int) -> int:
    if batch_size < 1:
        raise InputError(f"batch_size is {batch_size}, but must be at least 1.")
    return batch_size
