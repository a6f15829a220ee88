"""Each side of a model as a list of sentence-transformers' own modules. Importing this needs that extra."""

import json
from pathlib import Path
from typing import Any

import torch
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn

from vtssl.export.folders import linear_layers
from vtssl.formats.files import write_json
from vtssl.network.model import Model
from vtssl.network.published.from_transformers import save_siglip_text
from vtssl.network.towers.clip_text import ClipTextTower
from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.naflex import NaFlexTower
from vtssl.network.towers.sentence import SentenceTower
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.timm_model import TimmTower


def image_route(model: Model, scratch: Path) -> list[Any]:
    return [*_image_tower(model.needed_image_tower(), scratch), *_head(model, "image")]


def text_route(model: Model, scratch: Path) -> list[Any]:
    text_map = [_dense(model.text_map)] if isinstance(model.text_map, nn.Linear) else []
    return [*_text_tower(model.needed_text_tower(), scratch), *text_map, *_head(model, "text")]


def _head(model: Model, side: str) -> list[Any]:
    layers = linear_layers(model.projection(side))
    return [*(_dense(layer, nn.ReLU() if name == "hidden" else None) for name, layer in layers.items()), Normalize()]


def _image_tower(tower: ImageTower, folder: Path) -> list[Any]:
    folder.mkdir()
    tower.export(folder)
    if isinstance(tower, TimmTower):
        # sentence-transformers reads the width of a timm model from here.
        update_json(folder / "config.json", num_features=tower.backbone.num_features)
    if tower.pooling == "class_and_mean":
        width = tower.width // 2
        backbone = _backbone(folder, "image", "last_hidden_state")
        return [backbone, Pooling(width, ("cls", "mean")), _without_class_token(tower)]
    if not tower.description.get("has_pooler", True):
        return [_backbone(folder, "image", "last_hidden_state"), Pooling(tower.width, "cls")]
    if not isinstance(tower, TimmTower | NaFlexTower) and _output(tower).pooler_output.ndim == 4:
        # A ResNet's is (n, width, 1, 1), which sentence-transformers takes for one token.
        return [_backbone(folder, "image", "pooler_output"), Pooling(tower.width, "mean")]
    return [_backbone(folder, "image", "pooler_output", pooled=True)]


def _without_class_token(tower: ImageTower) -> Dense:
    """Pooling's mean is over the class token c and the n patches. The patches' own is ((n + 1) * mean - c) / n."""
    if isinstance(tower, TimmTower):
        tokens = tower.backbone.forward_features(tower.normalize(tower.example()))
    else:
        tokens = _output(tower).last_hidden_state
    n = tokens.shape[1] - 1
    weight = torch.kron(torch.tensor([[1, 0], [-1 / n, (n + 1) / n]]), torch.eye(tower.width // 2))
    return Dense(tower.width, tower.width, bias=False, activation_function=None, init_weight=weight)


@torch.no_grad()
def _output(tower: ImageTower) -> Any:
    return tower.backbone(pixel_values=tower.normalize(tower.example()))


def _text_tower(tower: TextTower, folder: Path) -> list[Any]:
    is_siglip = isinstance(tower, ClipTextTower) and tower.is_siglip
    if is_siglip:
        save_siglip_text(tower, folder)
    else:
        TextTower.export(tower, folder)
        # Or AutoProcessor would build a CLIP's whole processor, and miss the half for images.
        update_json(folder / "tokenizer_config.json", processor_class=None)
    update_json(
        folder / "tokenizer_config.json", split_special_tokens=True, padding_side=tower.tokenizer.inner.padding_side
    )
    takes_mask = not isinstance(tower, ClipTextTower) or tower.takes_mask
    options: dict[str, Any] = {"return_attention_mask": takes_mask, "return_token_type_ids": False}
    if is_siglip:
        options |= {"padding": "max_length", "max_length": tower.tokenizer.max_length}
    if isinstance(tower, ClipTextTower):
        method = "get_text_features" if is_siglip else "forward"
        return [_backbone(folder, "text", "pooler_output", pooled=True, method=method, options=options)]
    backbone = _backbone(folder, "text", "last_hidden_state", options=options)
    if not isinstance(tower, SentenceTower):
        return [backbone, Pooling(tower.width, "cls" if tower.pooling == "first" else "mean")]
    about, width = tower.modules_after, tower.states(tower.example()).shape[-1]
    layers: list[Any] = list(tower.layers)
    after = [_dense(layer.linear, layer.activation) if hasattr(layer, "linear") else Normalize() for layer in layers]
    return [backbone, Pooling(width, about["modes"], about["include_prompt"]), *after]


def _backbone(
    folder: Path,
    side: Any,
    output: str,
    *,
    pooled: bool = False,
    method: str = "forward",
    options: dict[str, Any] | None = None,
) -> Transformer:
    """The network in `folder`. Left to infer what it takes, it would put texts through a chat template."""
    processing: Any = options and {side: options}
    return Transformer(
        str(folder),
        modality_config={side: {"method": method, "method_output_name": output}},
        module_output_name="sentence_embedding" if pooled else "token_embeddings",
        processing_kwargs=processing,
    )


def _dense(linear: nn.Linear, activation: nn.Module | None = None) -> Dense:
    dense = Dense(linear.in_features, linear.out_features, linear.bias is not None, activation)
    dense.linear.load_state_dict(linear.state_dict())
    return dense


def update_json(path: Path, **values: object) -> None:
    write_json(path, json.loads(path.read_bytes()) | values)
