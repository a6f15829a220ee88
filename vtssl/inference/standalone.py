"""Encodes images and texts with the ONNX model in this folder.

It needs `pip install onnxruntime 'tokenizers<1' pillow numpy`, and nothing else.

    from encode import Encoder

    encoder = Encoder()
    images, texts = encoder.encode_images(["a.jpg"]), encoder.encode_texts(["a dog", "a cat"])
    scores = images.projected @ texts.projected.T
"""

import html
import json
import math
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnxruntime import InferenceSession, SessionOptions
from PIL import Image
from tokenizers import Tokenizer

AT_ONCE = 16
# How far each filter reaches, and its weight at a distance within that.
_FILTERS: dict[int, tuple[int, Callable[[Any], Any]]] = {
    Image.Resampling.BILINEAR: (1, lambda x: 1 - x),
    Image.Resampling.BICUBIC: (
        2,
        lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((5 - x) * x - 8) * x / 2 + 2),
    ),
}


class Encoded(NamedTuple):
    features: np.ndarray
    projected: np.ndarray
    """At unit length. The inner product of an image's and a text's is their score."""


class Encoder:
    """Each graph is loaded when it is first used, so a server that only takes queries never loads that of images."""

    def __init__(self, folder: str | os.PathLike[str] = Path(__file__).parent) -> None:
        self.folder = Path(folder).absolute()
        self.preprocessing = json.loads((self.folder / "preprocessing.json").read_bytes())
        self._sessions: dict[str, InferenceSession] = {}

    def encode_images(self, images: Iterable[Any]) -> Encoded:
        """Takes paths, open files or PIL images."""
        return _in_batches(lambda batch: self.encode_pixels([self.pixels(open_image(own)) for own in batch]), images)

    def encode_texts(self, texts: Iterable[str]) -> Encoded:
        return _in_batches(lambda batch: Encoded(*self.run("text", self.tokens(batch))), texts)

    def encode_pixels(self, pixels: list[np.ndarray]) -> Encoded:
        if "patch" in self.preprocessing and len(pixels) > 1:  # Each image has a shape of its own.
            return _joined(self.encode_pixels([own]) for own in pixels)
        return Encoded(*self.run("image", {"pixels": np.stack(pixels)}))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """An RGB image as the bytes (3, height, width) that the graph takes."""
        own, size, left, top = self.preprocessing, self.preprocessing["size"], 0, 0
        shape = kept = _within_patches(image.size, own["patch"], size) if "patch" in own else (size, size)
        if "crop" in own:
            shape = tuple(int(own["short_side"] * side / min(image.size)) for side in image.size)
            left, top = ((int if "resizer" in own else round)((side - size) / 2) for side in shape)
        resampling = Image.Resampling[own["interpolation"].upper()]
        if max(image.size) > 100 * min(image.size):  # Enlarged whole, a thin image would take gigabytes.
            box = np.array([[left, top], [left + kept[0], top + kept[1]]]) * image.size / shape
            return np.asarray(image.resize(kept, resampling, tuple(box.flat), reducing_gap=8)).transpose(2, 0, 1)
        if "resizer" in own and resampling in _FILTERS:
            columns = _resampled(np.asarray(image.transpose(Image.Transpose.TRANSPOSE)), shape[0], resampling)
            levels = _resampled(columns.swapaxes(0, 1), shape[1], resampling)
        else:
            levels = np.asarray(image.resize(shape, resampling))
        return levels[top : top + kept[1], left : left + kept[0]].transpose(2, 0, 1)

    def tokens(self, texts: list[str]) -> dict[str, np.ndarray]:
        own = self.preprocessing
        texts = [html.unescape(html.unescape(text)) for text in texts] if own.get("open_clip") else texts
        # Half of an emoji would be refused, and an empty text may have no token to pool.
        texts = [(own.get("prompt", "") + text).encode(errors="replace").decode() or " " for text in texts]
        rows = self._tokenizer.encode_batch(texts)
        ids, mask = [row.ids for row in rows], [row.attention_mask for row in rows]
        return {"input_ids": np.array(ids, np.int64), "attention_mask": np.array(mask, np.int64)}

    def run(self, graph: str, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        if graph not in self._sessions:
            # Each graph has its own threads, which would go on spinning and slow the next graph down.
            (options := SessionOptions()).add_session_config_entry("session.force_spinning_stop", "1")
            self._sessions[graph] = InferenceSession(self.folder / f"{graph}.onnx", options)
        return self._sessions[graph].run(None, inputs)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.encode_special_tokens = True  # "[SEP]" in a text is those five characters.
        return tokenizer


def open_image(source: "Any") -> "Image.Image":
    """Upright, in sRGB and on white, as vtssl reads it."""
    from contextlib import suppress
    from io import BytesIO

    import numpy as np
    from PIL import Image, ImageCms, ImageOps

    if str(source).lower().endswith((".heic", ".heif", ".hif")):
        import pi_heif  # pip install pi-heif

        pi_heif.register_heif_opener()
    image = ImageOps.exif_transpose(source if isinstance(source, Image.Image) else Image.open(source))
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    opacity = image.convert("RGBA").getchannel("A")
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # Viewers ignore a damaged profile too.
            to_srgb = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
            colours = Image.fromarray(np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * 51).convert(mode)
            # One that hardly moves any colour is sRGB by another name.
            if np.abs(np.asarray(to_srgb.apply(colours), int) - np.asarray(colours.convert("RGB"))).max() > 2:
                image = to_srgb.apply(image)
    image = Image.merge("RGBA", [*image.convert("RGB").split(), opacity])
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _resampled(levels: np.ndarray, size: int, resampling: int) -> np.ndarray:
    """Resizes the first axis as transformers does, with weights of 16 bits. Pillow's finer ones round otherwise."""
    (reach, weigh), scale = _FILTERS[resampling], len(levels) / size
    centres, spread = (np.arange(size)[:, None] + 0.5) * scale, max(scale, 1)
    taps = (centres - reach * spread + 0.5).clip(0).astype(int) + np.arange(2 * math.ceil(reach * spread) + 1)
    distances = np.abs(taps + 0.5 - centres) / spread
    weights = np.where((distances < reach) & (taps < len(levels)), weigh(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    bits = min(22, int(math.log2((2**15 - 0.5) / weights.max())))
    whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    sums = np.einsum("ot,ot...->o...", whole, np.ascontiguousarray(levels)[taps.clip(max=len(levels) - 1)])
    return ((sums + 2 ** (bits - 1)) >> bits).clip(0, 255).astype(np.uint8)


def _within_patches(shape: tuple[int, int], patch: int, size: int) -> Any:
    """The largest size of about this shape that has no more patches than a square of `size`."""
    low, high = 1e-6, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        fits = math.prod(math.ceil(side * middle / patch) for side in shape) <= (size // patch) ** 2
        low, high = (middle, high) if fits else (low, middle)
    return math.ceil(shape[0] * low / patch) * patch, math.ceil(shape[1] * low / patch) * patch


def _in_batches(encode: Callable[[list[Any]], Encoded], items: Iterable[Any]) -> Encoded:
    rest = iter([items] if isinstance(items, str | os.PathLike | Image.Image) else items)
    return _joined(map(encode, iter(lambda: list(islice(rest, AT_ONCE)), [])))


def _joined(parts: Iterable[Encoded]) -> Encoded:
    found = list(parts) or [Encoded(*np.empty((2, 0, 0), np.float32))]
    return Encoded(*map(np.concatenate, zip(*found, strict=True)))
