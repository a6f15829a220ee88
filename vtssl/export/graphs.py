"""The towers as ONNX graphs, with the normalisation, the pooling and the maps inside."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.errors import Error, first_line, needs_extra
from vtssl.export.tokenizer_json import has_one_length, plain_tokenizer
from vtssl.formats.files import checksum, write_json
from vtssl.inference.classification import current_probe
from vtssl.inference.onnx_model import PROBE, describe
from vtssl.inference.stored_probe import OutdatedProbe
from vtssl.network.model import Model
from vtssl.network.network import Network
from vtssl.network.towers.naflex import NaFlexTower
from vtssl.network.towers.open_clip_halves import OpenClipTextTower
from vtssl.network.trainable import traceable

_FREE = torch.export.Dim.DYNAMIC
# Of unequal lengths, and with what tokenizers most often treat in different ways.
_TEXTS = ["a", "A Dog's  T-shirt (red/blue) & 12 <b>caf\u00e9s</b>, \u201cnew\u201d", "two dogs on a beach. " * 200]
_OTHERWISE = "Use another --format."


class _Side(nn.Module):
    def __init__(self, model: Network, side: str) -> None:
        super().__init__()
        self.model, self.side = model, side

    def both(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return z, F.normalize(self.model.projection(self.side)(z), dim=1)


class _Images(_Side):
    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        tower = self.model.needed_image_tower()
        return self.both(tower.pooled(tower.normalize(pixels)))  # The tower's own layout would fix the batch size.


class _Texts(_Side):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        return self.both(self.model.represent("text", {"input_ids": input_ids, "attention_mask": attention_mask}))


class _Head(_Side):
    def forward(self, z: Tensor) -> tuple[Tensor]:
        return self.both(z)[1:]


def save_as_onnx(model: Model, folder: Path) -> None:
    with needs_extra("onnx"):
        import onnxscript  # noqa: F401

        from vtssl.inference import standalone
    model, preprocessing = traceable(whole := model), dict[str, object]()
    shutil.copyfile(standalone.__file__, folder / "encode.py")
    (folder / "heads").mkdir()
    for side, save in (("text", _save_text_side), ("image", _save_image_side)):
        if side in model.towers():
            write_json(folder / "preprocessing.json", preprocessing := preprocessing | _preprocessing(model, side))
            z = save(model, standalone.Encoder(folder))
            _export(_Head(model, side), {"z": z[:2]}, {"z": z}, {0: _FREE}, folder / "heads" / f"{side}.onnx")
    describe_graphs(whole, folder)
    save_classifier(whole, folder)


def describe_graphs(model: Model, folder: Path, is_rounded: bool = False) -> None:
    rounded = {side: checksum(folder / f"{side}.onnx") for side in model.towers() if is_rounded}
    describe(model.embedder(), {side: model.features_width(side) for side in model.towers()}, folder, rounded)


def save_classifier(model: Model, folder: Path) -> None:
    """The model's own, or else its run's probe. Without the paths of its data, since the folder gets published."""
    probe = model.embedder().classifier()
    if not probe and model.probe_file and model.probe_file.exists():
        with suppress(OutdatedProbe):
            probe = current_probe(model.embedder(), model.probe_file)
    if probe and probe.modality == "image":
        probe._replace(weights=None, fitted_on=None, settings=None).write(folder / PROBE)


def _preprocessing(model: Network, side: str) -> dict[str, object]:
    if side == "text":
        text = model.needed_text_tower()
        rare = {"prompt": text.tokenizer.prompt, "open_clip": isinstance(text, OpenClipTextTower)}
        return {"max_length": text.tokenizer.max_length} | {key: value for key, value in rare.items() if value}
    resize = (tower := model.needed_image_tower()).resize
    own: dict[str, object] = {"size": resize.size, "interpolation": resize.interpolation}
    own |= {"crop": "centre", "short_side": resize.short_side} if resize.crop else {}
    own |= {"resizer": resize.resizer} if resize.resizer != "pillow" else {}
    return own | ({"patch": tower.backbone.config.patch_size} if isinstance(tower, NaFlexTower) else {})


def _save_image_side(model: Network, encoder: Any) -> Tensor:
    tower, rng = model.needed_image_tower(), torch.Generator().manual_seed(0)
    size, free = tower.resize.size, {0: _FREE}
    pixels = torch.randint(256, (3, 3, size, size), dtype=torch.uint8, generator=rng)
    example = pixels[:2]
    if isinstance(tower, NaFlexTower):
        patch = tower.backbone.config.patch_size
        free |= {axis: patch * torch.export.Dim(name, min=1) for axis, name in ((2, "rows"), (3, "columns"))}
        example, pixels = pixels[:2, :, : 2 * patch, : 3 * patch].contiguous(), pixels[:, :, :, :patch].contiguous()
    return _export(
        _Images(model, "image"), {"pixels": example}, {"pixels": pixels}, free, encoder.folder / "image.onnx"
    )


def _save_text_side(model: Network, encoder: Any) -> Tensor:
    tower = model.needed_text_tower()
    plain_tokenizer(tower).save(str(encoder.folder / "tokenizer.json"), pretty=False)
    example, other = (
        {name: torch.from_numpy(rows) for name, rows in encoder.tokens(texts).items()}
        for texts in (["two dogs", "a dog"], _TEXTS)
    )
    if not torch.equal(other["input_ids"], tower.tokenizer(_TEXTS)["input_ids"]):
        raise Error(f"A tokenizer.json would not give the tokens that this model's tokenizer does. {_OTHERWISE}")
    free = {0: _FREE} | ({} if has_one_length(tower) else {1: _FREE})
    return _export(_Texts(model, "text"), example, other, free, encoder.folder / "text.onnx")


def _export(side: _Side, example: dict[str, Tensor], other: dict[str, Tensor], free: dict, path: Path) -> Tensor:
    """Checks the graph on inputs of another shape, since a trace can silently fix a size. Returns their features."""
    from onnxruntime import InferenceSession
    from onnxscript import opset18

    try:
        with _quietly(), torch.no_grad():
            expected = side.eval()(**other)
            names = ["features", "projected"][-len(expected) :]
            shapes = dict.fromkeys(example, free)
            # transformers checks some inputs with this operator, which the exporter does not know.
            checks: dict = {torch.ops.aten._is_all_true.default: lambda is_true: opset18.Identity(is_true)}
            graph = torch.onnx.export(
                side,
                kwargs=example,
                dynamic_shapes=shapes,
                output_names=names,
                verbose=False,
                custom_translation_table=checks,
            )
            assert graph is not None
            _drop_stack_traces(graph.model)
            graph.save(path)
        found = InferenceSession(path).run(None, {name: rows.numpy() for name, rows in other.items()})
    except OSError:
        raise
    except Exception as error:
        raise Error(f"torch cannot export {path.name} ({first_line(error.__cause__ or error)}). {_OTHERWISE}") from None
    for own, wanted in zip(found, expected, strict=True):
        if not np.allclose(own, wanted, rtol=0, atol=1e-3 * wanted.abs().max().item()):
            raise Error(f"{path.name} does not reproduce the model's outputs. {_OTHERWISE}")
    return expected[0]


def _drop_stack_traces(model: Any) -> None:
    """They hold paths of the machine that exported, and a folder gets published."""
    for node in model.graph.all_nodes():
        node.metadata_props.clear()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs every optional operator that it does not find."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
