"""The text half of a CLIP or a SigLIP from transformers, without its projection."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from vtssl.errors import InputError
from vtssl.network.towers.layouts import model_config
from vtssl.network.towers.text import TextTower
from vtssl.settings.config import Config

FAMILIES = ("clip", "siglip", "siglip2")


class ClipTextTower(TextTower):
    """It pools as it was trained to: CLIP at the end-of-text token, and SigLIP at the last of a fixed length."""

    library = "sentence-transformers"

    def __init__(self, network: Any, tokenizer: Any, max_length: int, pooling: str = "mean") -> None:
        network = getattr(network, "text_model", network)
        self.is_siglip = hasattr(network, "head")
        if self.is_siglip:
            # Its projection is G's job. Its last position is padding, so a shorter row would give other features.
            network.head, max_length = nn.Identity(), network.config.max_position_embeddings
            _finish_only_last_position(network.encoder.layers[-1])
        else:
            _pool_at_the_end(network, tokenizer)
        self.takes_mask = "attention_mask" in tokenizer.model_input_names
        super().__init__(network, tokenizer, max_length, "mean", fixed_length=self.is_siglip)
        if pooling != "mean":
            raise InputError("The text half of a CLIP or a SigLIP has its own pooling. Leave text.pooling unset.")

    @classmethod
    def recognises(cls, config: Config) -> bool:
        return _is_of_family(model_config("text.name", config.text.name))

    @classmethod
    def stored_as(cls, description: dict[str, Any], folder: Path) -> bool:
        return _is_of_family(json.loads((folder / "config.json").read_bytes()))

    def forward(self, tokens: Mapping[str, Tensor]) -> Tensor:
        names = ("input_ids", "attention_mask") if self.takes_mask else ("input_ids",)
        return self.backbone(**{name: self._on_device(tokens[name]) for name in names}).pooler_output


def _pool_at_the_end(network: Any, tokenizer: Any) -> None:
    """With OpenAI's eos_token_id of 2, transformers pools at the highest id, which may be an added token's."""
    end = tokenizer("a")["input_ids"][-1]
    is_highest = network.eos_token_id == 2 and end == max(tokenizer.get_vocab().values())
    if end in tokenizer.all_special_ids and not is_highest:
        network.eos_token_id = network.config.eos_token_id = end


def _finish_only_last_position(block: Any) -> None:
    """Spares three quarters of the last block's work. Its result is broadcast to positions that nothing reads."""
    for layer in (block.self_attn.out_proj, block.mlp):
        layer.register_forward_pre_hook(_last_position)


def _last_position(_: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0][:, -1:]


def _is_of_family(config: dict[str, Any]) -> bool:
    return config.get("model_type", "").removesuffix("_text_model") in FAMILIES
