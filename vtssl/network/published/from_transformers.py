"""CLIP, SigLIP and SigLIP 2, as transformers saves them."""

from pathlib import Path
from typing import Any

import torch
import transformers

from vtssl.errors import InputError
from vtssl.network.published import Parts
from vtssl.network.towers.clip_text import FAMILIES, ClipTextTower
from vtssl.network.towers.hub import explained
from vtssl.network.towers.layouts import MODULES, further_modules, model_config, sentence_settings
from vtssl.network.towers.naflex import NaFlexTower
from vtssl.network.towers.networks import pretrained, published_config, quiet, stored_config, untrained
from vtssl.network.towers.tokenizer import load_tokenizer
from vtssl.network.towers.vision import VisionTower

_PROCESSORS = {"clip": "CLIPProcessor", "siglip": "SiglipProcessor", "siglip2": "Siglip2Processor"}
_PROJECTIONS = {
    "clip": {"image": "visual_projection", "text": "text_projection"},
    "siglip": {"text": "text_model.head"},
}
_PROJECTIONS["siglip2"] = _PROJECTIONS["siglip"]


def recognises(key: str, name: str) -> bool:
    return model_config(key, name).get("model_type") in FAMILIES


def read(key: str, name: str) -> Parts:
    sentence = sentence_settings(name)
    if added := further_modules(name) + [own for own in ("prompt", "truncate_dim") if sentence.get(own)]:
        raise InputError(
            f"{name} is a sentence-transformers model whose embeddings also depend on its {' and '.join(added)}, which "
            f"vtssl cannot add to a whole model. To do without, name its first module's folder, or a copy with no "
            f"{MODULES}."
        )
    with explained(key, name, "Check that transformers itself can load it."), quiet():
        network, _ = pretrained(name, published_config(name), "image")
        config, paths = network.config, _PROJECTIONS[network.config.model_type]
        projections = {side: network.get_submodule(path).state_dict() for side, path in paths.items()}
        image = (NaFlexTower if config.model_type == "siglip2" else VisionTower).of(network.vision_model, name)
        text = ClipTextTower(network, load_tokenizer(name), sentence.get("max_seq_length") or 2**31).checked(name)
    bias = network.logit_bias.item() if hasattr(network, "logit_bias") else None
    origin = {"library": "transformers", "config": config.to_dict() | {"_name_or_path": ""}}
    return Parts({"image": image, "text": text}, projections, network.logit_scale.item(), bias, origin)


def write(parts: Parts, folder: Path) -> None:
    image: Any = parts.towers["image"]
    text: Any = parts.towers["text"]
    with quiet():
        config = stored_config(parts.origin["config"] | {"vision_config": image.backbone.config.to_dict()})
        config.text_config.eos_token_id = text.network_config.eos_token_id  # Where a CLIP pools.
        network = untrained(config)
        weights = image.backbone.state_dict(prefix="vision_model.") | text.backbone.state_dict(prefix="text_model.")
        for side, path in _PROJECTIONS[config.model_type].items():
            weights |= {f"{path}.{name}": value for name, value in parts.projections[side].items()}
        scalars = {"logit_scale": parts.logit_scale, "logit_bias": parts.logit_bias}
        weights |= {k: torch.full_like(getattr(network, k), v) for k, v in scalars.items() if v is not None}
        network.load_state_dict(weights)
        network.save_pretrained(folder)
        save_processor(config.model_type, image.processor(), text.tokenizer.inner, folder)


def save_siglip_text(text: Any, folder: Path) -> None:
    """Saves a SigLIP's text tower beside a tiny, unused image half, since AutoModel cannot build it alone."""
    family, width = text.network_config.model_type.removesuffix("_text_model"), text.width
    unused = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    own = text.network_config.to_dict() | {"projection_size": width, "_name_or_path": ""}
    network = untrained(stored_config({"model_type": family, "text_config": own, "vision_config": unused}))
    # The tower's features are those before this head.
    head = {"head.weight": torch.eye(width), "head.bias": torch.zeros(width)}
    network.text_model.load_state_dict(text.backbone.state_dict() | head)
    network.save_pretrained(folder)
    images = getattr(transformers, _PROCESSORS[family].replace("Processor", "ImageProcessor"))()
    save_processor(family, images, text.tokenizer.inner, folder)


def save_processor(family: str, image_processor: Any, tokenizer: Any, folder: Path) -> None:
    getattr(transformers, _PROCESSORS[family])(image_processor, tokenizer).save_pretrained(folder)
    # For readers that look for it in a file of its own.
    image_processor.save_pretrained(folder)
