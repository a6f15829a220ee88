"""A folder that `vtssl export --format onnx` wrote, as a model. It runs vtssl's own copy of the folder's encode.py."""

import hashlib
from collections.abc import Collection, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from vtssl.data.images.decoding import ImageInput, decode
from vtssl.errors import InputError, checks_arguments, first_line, is_out_of_memory, needs_extra, unknown
from vtssl.formats.files import read_versioned, write_versioned
from vtssl.inference.embedder import Embedder, Encoder
from vtssl.inference.extraction import in_order
from vtssl.inference.methods import Methods
from vtssl.inference.stored_probe import StoredProbe

_DESCRIPTION, PROBE = "vtssl.json", "probe.safetensors"
_AT_ONCE = 16


def is_onnx(folder: Path) -> bool:
    marks = (_DESCRIPTION, "image.onnx", "text.onnx")
    return (folder / "preprocessing.json").is_file() and any((folder / name).is_file() for name in marks)


def describe(model: Embedder, widths: dict[str, int], folder: Path, rounded: dict[str, str]) -> None:
    """Writes what vtssl needs beside the graphs. `rounded` has the checksums of those whose weights are in int8."""
    names = {"model": _varied(model.identity(), *rounded.values())}
    if "image" in model.sides:
        # Rounded vectors lie in the same space, but an index should hold only what a fresh one would.
        own = [rounded["image"]] if rounded else []
        names |= {"image_side": model.image_identity(), "index": _varied(model.index_name(), *own)}
    bias, one = model.logits(np.array([0.0, 1.0])).tolist()
    scores = {"scale": one - bias, "bias": bias, "prompt": model.prompt()}
    write_versioned(folder / _DESCRIPTION, names | scores | {"widths": widths, "pillow": version("pillow")})


class OnnxEmbedder:
    probe_file = None

    def __init__(self, folder: Path) -> None:
        with needs_extra("onnx"):
            from vtssl.inference import standalone
        if not (folder / _DESCRIPTION).exists():
            raise InputError(f"{folder} has no {_DESCRIPTION}, which vtssl needs to run it. Export its model again.")
        self._folder, self._about = folder, read_versioned(folder / _DESCRIPTION)
        self._graphs = self._checked(standalone.Encoder, folder)
        self.widths: dict[str, int] = self._checked(self._about.__getitem__, "widths")
        self.sides: Collection[str] = tuple(self.widths)

    def identity(self) -> str:
        return self._about["model"]

    def image_identity(self) -> str:
        return self._about["image_side"]

    def index_name(self) -> str:
        """That of the model which was exported, if this one gives the same embeddings."""
        name, pillow = self._about["index"], version("pillow")
        return name if pillow == self._about["pillow"] else _varied(name, pillow)

    def encoder(self, side: str) -> Encoder:
        self._check_side(side)
        encode = self._graphs.encode_pixels if side == "image" else self._graphs.encode_texts
        prepare = self._pixels if side == "image" else None
        return Encoder(prepare, lambda items: self._checked(encode, items).features, _AT_ONCE)

    def project(self, z: np.ndarray, side: str) -> np.ndarray:
        self._check_side(side)
        return self._checked(self._graphs.run, f"heads/{side}", {"z": z.astype(np.float32)})[0]

    def logits(self, cosines: np.ndarray) -> np.ndarray:
        return cosines * self._about["scale"] + self._about["bias"]

    def prompt(self) -> str:
        return self._about["prompt"]

    def classifier(self) -> StoredProbe | None:
        return StoredProbe.read(file) if (file := self._folder / PROBE).exists() else None

    def _pixels(self, image: ImageInput) -> np.ndarray:
        return self._graphs.pixels(decode(image))

    def _check_side(self, side: str) -> None:
        if side not in ("image", "text"):
            raise unknown("There is no modality", side, ("image", "text"))
        if side not in self.sides:
            raise InputError(f"This model was trained on {next(iter(self.sides))}s alone, so it has no {side} tower.")

    def _checked(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # ONNX Runtime and tokenizers raise subclasses of nothing more particular.
            if is_out_of_memory(error):
                raise
            raise InputError(f"The model in {self._folder} is damaged ({first_line(error)}). Copy it again.") from None


class OnnxModel(Methods):
    """What `vtssl.load` returns for an ONNX folder. It needs no torch, and returns NumPy arrays in place of tensors."""

    def __init__(self, folder: Path) -> None:
        self._embedder = OnnxEmbedder(folder)

    def embedder(self) -> OnnxEmbedder:
        return self._embedder

    @property
    def classes(self) -> list[str]:
        """The class names of the model's own classifier, or of the probe that its run had."""
        if not (probe := self._embedder.classifier()):
            raise InputError("This model has no classes. Export a run that has a classifier or a linear probe.")
        return probe.classes

    @checks_arguments
    def encode_images(
        self, images: Iterable[ImageInput], projected: bool = False, batch_size: int = _AT_ONCE
    ) -> np.ndarray:
        """As `Model.encode_images`."""
        return self._encoded("image", images, projected, batch_size)

    @checks_arguments
    def encode_texts(self, texts: Iterable[str], projected: bool = False, batch_size: int = _AT_ONCE) -> np.ndarray:
        """As `Model.encode_texts`."""
        return self._encoded("text", texts, projected, batch_size)

    @checks_arguments
    def similarity(self, images: Iterable[ImageInput], texts: Iterable[str], logits: bool = False) -> np.ndarray:
        """As `Model.similarity`."""
        s = self.encode_texts(texts, projected=True)
        cosines = self.encode_images(images, projected=True) @ s.T
        return self._embedder.logits(cosines) if logits else cosines

    def _encoded(self, side: str, inputs: Iterable[Any], projected: bool, batch_size: int) -> np.ndarray:
        blocks = self._extracted(side, inputs, batch_size)
        count = sum(len(rows) for rows, _ in blocks)
        z = in_order(blocks, count) if count else np.empty((0, self._embedder.widths[side]), np.float32)
        return self._embedder.project(z, side) if projected else z


def _varied(name: str, *variations: str) -> str:
    return hashlib.sha256(" ".join([name, *variations]).encode()).hexdigest()[:32] if variations else name
