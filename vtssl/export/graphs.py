"""The towers as ONNX graphs, with the normalisation, the pooling and the maps inside."""

import logging
import warnings
from pathlib import Path

import numpy as np
import tokenizers
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.errors import Error, first_line, needs_extra
from vtssl.formats.files import write_json
from vtssl.network.network import Network
from vtssl.network.towers.text import TextTower
from vtssl.network.trainable import traceable

_FREE = torch.export.Dim.DYNAMIC


class _Side(nn.Module):
    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model


class _Images(_Side):
    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        tower = self.model.needed_image_tower()
        z = tower.pooled(tower.normalize(pixels))  # The tower's own layout would fix the batch size.
        return z, F.normalize(self.model.projection("image")(z), dim=1)


class _Texts(_Side):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(tokens={"input_ids": input_ids, "attention_mask": attention_mask})
        return output.text_features, output.text_embeddings


def save_as_onnx(model: Network, folder: Path) -> None:
    with needs_extra("onnx"):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    model = traceable(model)
    preprocessing: dict[str, object] = {}
    if model.image_tower:
        resize, rng = model.image_tower.resize, torch.Generator().manual_seed(0)
        pixels = torch.randint(256, (3, 3, resize.size, resize.size), dtype=torch.uint8, generator=rng)
        _export(_Images(model), {"pixels": pixels[:2]}, {"pixels": pixels}, {0: _FREE}, folder / "image.onnx")
        preprocessing |= {"size": resize.size, "interpolation": resize.interpolation}
        if resize.crop:
            preprocessing |= {"crop": "centre", "short_side": resize.short_side}
        if resize.resizer != "pillow":
            preprocessing["resizer"] = resize.resizer
    if model.text_tower:
        _save_text_side(model, model.text_tower, folder)
        preprocessing["max_length"] = model.text_tower.tokenizer.max_length
        if prompt := model.text_tower.tokenizer.prompt:
            preprocessing["prompt"] = prompt
    write_json(folder / "preprocessing.json", preprocessing)


def _save_text_side(model: Network, tower: TextTower, folder: Path) -> None:
    tokenizer = tower.tokenizer
    longer = tokenizer(["a", "a dog and a cat that sit on a long, sunny beach", "two dogs"])
    _export(_Texts(model), tower.example(), longer, {0: _FREE, 1: _FREE}, folder / "text.onnx")

    plain = tokenizers.Tokenizer.from_str(tokenizer.inner.backend_tokenizer.to_str())
    plain.enable_truncation(tokenizer.max_length)
    plain.enable_padding(pad_id=tokenizer.inner.pad_token_id, pad_token=tokenizer.inner.pad_token)
    plain.save(str(folder / "tokenizer.json"))


def _export(side: _Side, example: dict[str, Tensor], other: dict[str, Tensor], free: dict, path: Path) -> None:
    """Exports a graph, and checks it on inputs of another shape, since a trace can silently fix a size."""
    import onnxruntime

    # The exporter logs every optional operator that it does not find.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            shapes = dict.fromkeys(example, free)
            graph = torch.onnx.export(
                side.eval(),
                kwargs=example,
                dynamic_shapes=shapes,
                output_names=["features", "projected"],
                verbose=False,
            )
            assert graph is not None
            graph.save(path)
            expected = side(**other)[0].numpy()
        found = onnxruntime.InferenceSession(path).run(["features"], {k: v.numpy() for k, v in other.items()})[0]
    except OSError:
        raise
    except Exception as error:
        raise Error(f"torch cannot export {path.name} ({first_line(error)}). {_OTHERWISE}") from None
    finally:
        logging.disable(logging.NOTSET)
    if not np.allclose(found, expected, rtol=0, atol=1e-3 * np.abs(expected).max()):
        raise Error(f"{path.name} does not reproduce the tower's features. {_OTHERWISE}")


_OTHERWISE = "Use another --format."
