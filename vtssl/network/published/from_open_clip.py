"""open_clip's models, as it saves them in a folder or on the Hugging Face hub."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vtssl.network.published import Parts
from vtssl.network.towers import open_clip_halves as halves
from vtssl.network.towers.hub import explained
from vtssl.network.towers.open_clip_models import is_open_clip, load_whole, tokenizer_of, untrained_whole

recognises = is_open_clip


def read(key: str, name: str) -> Parts:
    model, published = load_whole(key, name)
    projections = {side: halves.take_projection(model, side) for side in ("image", "text")}
    scale, bias = model.logit_scale.item(), None if model.logit_bias is None else model.logit_bias.item()
    with explained(key, name, "Check that open_clip itself can load it."):
        image = halves.OpenClipImageTower.of(model, published)
        text = halves.OpenClipTextTower(model, tokenizer_of(name, published), published)
    return Parts(
        {"image": image, "text": text}, projections, scale, bias, {"library": "open_clip", "config": published}
    )


def write(parts: Parts, folder: Path) -> None:
    text: Any = parts.towers["text"]
    model = untrained_whole(parts.origin["config"], text.text_model)
    weights = parts.towers["image"].backbone.state_dict(prefix="visual.") | text.backbone.state_dict()
    for side, projection in parts.projections.items():
        if (path := halves.projection_path(model, side)) in dict(model.named_parameters()):
            weights[path] = projection["weight"].T
        else:
            weights |= {f"{path}.{name}": value for name, value in projection.items()}
    scalars = {"logit_scale": parts.logit_scale, "logit_bias": parts.logit_bias}
    weights |= {k: torch.full_like(getattr(model, k), v) for k, v in scalars.items() if v is not None}
    model.load_state_dict(weights)
    safetensors.torch.save_model(model, str(folder / "open_clip_model.safetensors"))
    text.describe(folder)
