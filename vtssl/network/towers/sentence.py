"""A sentence-transformers model as the text tower, with its own pooling, dense layers and default prompt."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.errors import InputError
from vtssl.formats.files import write_json
from vtssl.network.towers.hub import explained, fetch
from vtssl.network.towers.layouts import Place, sentence_modules, sentence_settings
from vtssl.network.towers.lower_case import is_lower_case
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.weight_files import read_weights
from vtssl.settings.config import Config

# Each mode, in the order in which they are joined, with its key in older releases of sentence-transformers.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PLAIN = {"modes": ["mean"], "include_prompt": True, "prompt": "", "layers": []}


class _Dense(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool, activation_function: str) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation = getattr(nn, activation_function.rpartition(".")[2])()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.linear(x))


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class SentenceTower(TextTower):
    """`modules` describes what follows the transformer: its pooling modes, and its layers, of which None normalises."""

    stored_key = "sentence"
    modules_after: dict[str, Any] = _PLAIN

    @classmethod
    def recognises(cls, config: Config) -> bool:
        text = config.text
        return text.pretrained and text.pooling == "mean" and bool(sentence_modules(text.name))

    @classmethod
    def build(cls, config: Config, captions: Iterable[str]) -> Self:
        name = config.text.name
        listed = sentence_modules(name)
        kinds = [kind for kind, _ in listed]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise InputError(
                f"{name} is made of {', '.join(kinds)}. vtssl takes a Transformer, Pooling, Dense and Normalize."
            )

        def read(path: str) -> Any:
            return Place(name, path).read("config.json", "text.name")

        tower, own, pooling = super().build(config, captions), sentence_settings(name), read(listed[1][1])
        limit = min(tower.tokenizer.max_length, own["max_seq_length"] or 2**31)
        tower.tokenizer.inner.model_max_length = tower.tokenizer.max_length = limit
        modes = pooling.get("pooling_mode") or [mode for mode, key in _MODES.items() if pooling.get(key)] or "mean"
        with explained("text.name", name, "Check its Dense layers."):
            tower._attach(
                {
                    "modes": [modes] if isinstance(modes, str) else modes,
                    "include_prompt": pooling.get("include_prompt", True),
                    "prompt": own["prompt"] or "",
                    "layers": [_dense(read(path)) if kind == "Dense" else None for kind, path in listed[2:]],
                }
            )
            for layer, (_, path) in zip(tower.layers, listed[2:], strict=True):
                if isinstance(layer, _Dense):
                    layer.load_state_dict(_weights(name, path))
        return tower

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        return super().restore(description, folder)._attach(description["sentence"])

    def describe(self, folder: Path) -> dict[str, Any]:
        return super().describe(folder) | {"sentence": self.modules_after}

    def identity(self) -> list[object]:
        return [*super().identity(), self.modules_after]

    def export(self, folder: Path, network: Any = None) -> None:
        """Writes sentence-transformers' own layout, whose top folder is also a plain transformers model."""
        super().export(folder, network)
        about, width = self.modules_after, self.states(self.example()).shape[-1]
        pooling = {
            "word_embedding_dimension": width,
            "pooling_mode": about["modes"],
            "include_prompt": about["include_prompt"],
        }
        kinds = ["Transformer", "Pooling", *("Dense" if layer else "Normalize" for layer in about["layers"])]
        paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
        for path, settings in zip(paths[1:], [pooling, *about["layers"]], strict=True):
            write_json(folder / path / "config.json", settings or {})
        for path, layer in zip(paths[2:], self.layers, strict=True):
            if isinstance(layer, _Dense):
                safetensors.torch.save_model(layer, str(folder / path / "model.safetensors"))
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
        ]
        write_json(folder / "modules.json", modules)
        own = {"max_seq_length": self.tokenizer.max_length, "do_lower_case": is_lower_case(self.tokenizer.inner)}
        write_json(folder / "sentence_bert_config.json", own)
        prompts = {"prompts": {"text": about["prompt"]}, "default_prompt_name": "text"} if about["prompt"] else {}
        write_json(folder / "config_sentence_transformers.json", prompts)

    def forward(self, tokens: Mapping[str, Tensor]) -> Tensor:
        if self.modules_after is _PLAIN:
            return super().forward(tokens)
        states, mask = self.states(tokens), self._on_device(tokens["attention_mask"])
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
        mask = (mask * (positions > self.skipped))[..., None].to(states.dtype)
        total, count, weights = (states * mask).sum(dim=1), mask.sum(dim=1).clamp(min=1), mask * positions[:, None]
        modes = {
            "cls": lambda: states[:, self.skipped],
            "max": lambda: states.masked_fill(mask == 0, -torch.inf).amax(dim=1),
            "mean": lambda: total / count,
            "mean_sqrt_len_tokens": lambda: total / count.sqrt(),
            "weightedmean": lambda: (states * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1),
            "lasttoken": lambda: (states * (weights == weights.amax(dim=1, keepdim=True))).sum(dim=1),
        }
        return self.layers(torch.cat([modes[mode]() for mode in self.modules_after["modes"]], dim=1))

    def _like(self, network: Any, config: Config) -> Self:
        if config.text.pooling != "mean":
            raise InputError(f"The tower of {config.text.name} has its own pooling. Leave text.pooling unset.")
        return super()._like(network, config)._attach(self.modules_after)

    def _attach(self, modules: dict[str, Any]) -> Self:
        self.modules_after, self.tokenizer.prompt = modules, modules["prompt"]
        self.layers = nn.Sequential(*(_Dense(**layer) if layer else _Normalize() for layer in modules["layers"]))
        ids = self.tokenizer.inner(self.tokenizer.cased(modules["prompt"]))["input_ids"] if modules["prompt"] else []
        prompt_tokens = len(ids) - (ids[-1] in self.tokenizer.inner.all_special_ids) if ids else 0
        self.skipped = 0 if modules["include_prompt"] else prompt_tokens
        self._measure()
        return self


def _dense(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("use_residual"):
        raise ValueError("it has a residual connection")
    defaults = {"bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
    return {key: (defaults | config)[key] for key in ("in_features", "out_features", *defaults)}


def _weights(name: str, path: str) -> dict[str, Tensor]:
    if not (file := fetch(name, f"{path}/model.safetensors", f"{path}/pytorch_model.bin")):
        raise FileNotFoundError(f"it has no {path}/model.safetensors")
    return read_weights(file)
