"""Any transformers model as the text tower."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.network.towers.base import Tower, dropout_options, without_nulls
from vtssl.network.towers.hub import explained
from vtssl.network.towers.networks import (
    checkpoint_activations,
    pretrained,
    published_config,
    quiet,
    stored_config,
    untrained,
    with_options,
)
from vtssl.network.towers.tokenizer import Tokenizer, learn_tokenizer, load_tokenizer
from vtssl.runtime.devices import send
from vtssl.runtime.kernels.unpadded import Packing, allow_packing, encode_packed, masking
from vtssl.settings import sections
from vtssl.settings.config import Config

_REMEDY = "Name a transformers text model or its folder, and check text.options."
_PROVENANCE = ("_name_or_path", "architectures", "dtype")
_DROPOUT = re.compile(r"dropout|pdrop|layerdrop")


class TextTower(Tower):
    """A transformers encoder and its pooling. It takes input_ids and attention_mask, each (n, length)."""

    library: str | None = "transformers"
    packs, shapes_vary = False, True

    def __init__(self, network: Any, tokenizer: Any, max_length: int, pooling: str, fixed_length: bool = False) -> None:
        super().__init__()
        self.network_config = network.config
        self.backbone = network.get_encoder() if getattr(network.config, "is_encoder_decoder", False) else network
        self.tokenizer = Tokenizer(tokenizer, min(max_length, _positions(network)), fixed_length)
        self.pooling = pooling
        self.packs = allow_packing(self.backbone)
        self._measure()

    @classmethod
    def build(cls, config: Config, captions: Iterable[str]) -> Self:
        settings = config.text
        with explained("text.name", settings.name, _REMEDY), quiet():
            architecture, tokenizer = _config_and_tokenizer(settings, captions)
            network = (
                pretrained(settings.name, architecture, "text")[0] if settings.pretrained else untrained(architecture)
            )
            return cls(network, tokenizer, settings.max_length, settings.pooling).checked(settings.name)

    @classmethod
    def build_tokenizer(cls, config: Config, captions: Iterable[str]) -> Tokenizer:
        """The tokenizer that `build` would give the tower, without fetching the weights of a transformers model."""
        if cls.library is None:
            return cls.build(config, captions).tokenizer
        with explained("text.name", config.text.name, _REMEDY), quiet():
            architecture, tokenizer = _config_and_tokenizer(config.text, captions)
            with torch.device("meta"):
                return Tokenizer(tokenizer, min(config.text.max_length, _positions(untrained(architecture))))

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        stored = json.loads((folder / "config.json").read_bytes())
        with quiet():
            config = stored_config(stored)
            tokenizer = load_tokenizer(str(folder))
            return cls(untrained(config), tokenizer, description["max_length"], description["pooling"])

    def restarted(self, config: Config) -> Self:
        architecture, name = self.plain_config(), config.text.name
        options = dropout_options(config.text.options, architecture.to_dict(), "text.options")
        is_same = (config.text.max_length, config.text.pooling) == (self.tokenizer.max_length, self.pooling)
        if is_same and not options and config.text.dropout is None:
            return self.checked(name)
        with explained("text.name", name, "Check text.options."), quiet():
            network = untrained(_with_options(architecture, replace(config.text, options=options)))
            tower = self._like(network, config)
            tower.load_state_dict(self.state_dict())
        if tower.pooling != self.pooling:
            log.warning(f"{name} was trained with text.pooling {self.pooling}, and it is now {tower.pooling}.")
        return tower.checked(name)

    def export(self, folder: Path, network: Any = None) -> None:
        """`network` is saved in the backbone's place, such as the backbone with a language model's head."""
        network = network or self.backbone
        with quiet():
            if getattr(self.network_config, "is_encoder_decoder", False):
                # AutoModel builds the decoder too, which a run does not keep.
                network = untrained(self.network_config)
                network.get_encoder().load_state_dict(self.backbone.state_dict())
            network.save_pretrained(folder)
            self.tokenizer.inner.save_pretrained(folder)

    def looks_ahead(self) -> bool:
        """Whether a token's state depends on the tokens after it, as in BERT but not in GPT-2."""
        tokens = self.tokenizer(["two dogs on a beach"] * 2)
        ids = tokens["input_ids"]
        ids[1, -1] = ids[1, 1] if ids[1, 1] != ids[1, -1] else self.tokenizer.inner.pad_token_id
        first, second = self.eval().states(tokens).detach()[:, :-1]
        return not first.allclose(second, rtol=0, atol=1e-6 * first.abs().max().item())

    def checked(self, name: str) -> Self:
        """Refuses, before the first step, a new tower that would fail or give every text the same features."""
        inner, rows = self.tokenizer.inner, self.backbone.get_input_embeddings().num_embeddings
        unused = set(inner.all_special_ids) - {inner.unk_token_id}
        if beyond := [token for token, number in inner.get_vocab().items() if number >= rows and number not in unused]:
            raise InputError(
                f"The tokenizer of {name} has {len(beyond)} tokens, such as {min(beyond)!r}, beyond the model's {rows} "
                "embeddings. Call resize_token_embeddings on the model and save it again, or use its own tokenizer."
            )
        if self.pooling == "first" and not self.looks_ahead():
            raise InputError(
                f"text.pooling is first, but in {name} the first token cannot see the rest of the text. "
                "Set --text.pooling mean."
            )
        return self

    def _like(self, network: Any, config: Config) -> Self:
        return type(self)(network, self.tokenizer.inner, config.text.max_length, config.text.pooling)

    def plain_config(self) -> Any:
        """A copy of the transformers configuration, without vtssl's unpadded attention."""
        return type(self.network_config).from_dict(self.network_config.to_dict())

    def describe(self, folder: Path) -> dict[str, Any]:
        self.network_config.save_pretrained(folder)
        self.tokenizer.inner.save_pretrained(folder)
        return {"max_length": self.tokenizer.max_length, "pooling": self.pooling}

    def collate(self, items: Sequence[Any]) -> dict[str, Tensor]:
        return self.tokenizer(items)

    def example(self) -> dict[str, Tensor]:
        return self.tokenizer(["a dog", "two dogs on a beach"])

    def other_example(self) -> dict[str, Tensor]:
        return self.tokenizer(["a man rides a red bus down the hill in the rain", "cats", "one green field"])

    def as_rows(self, states: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return self._packing(inputs).unpack(states) if self.packs else states

    def from_rows(self, states: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        return self._packing(inputs).pack(states) if self.packs else states

    def checkpoint_activations(self) -> None:
        with explained("text.name", self.network_config.model_type, "Turn train.checkpoint_activations off."):
            checkpoint_activations(self.backbone)

    def identity(self) -> list[object]:
        vocabulary = self.tokenizer.inner.get_vocab()
        sample = self.tokenizer(["Ünïcode, CASE and [SEP]"])["input_ids"].tolist()
        config = {key: value for key, value in self.network_config.to_dict().items() if key not in _PROVENANCE}
        return [sorted(config.items()), sorted(vocabulary.items()), sample, self.tokenizer.max_length, self.pooling]

    def forward(self, tokens: Mapping[str, Tensor]) -> Tensor:
        states = self.states(tokens)
        if self.pooling == "first":
            return states[:, 0]
        weights = self._on_device(tokens["attention_mask"])[..., None]
        weights = weights.to(torch.promote_types(states.dtype, torch.float32))
        return (states * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1)

    def states(self, tokens: Mapping[str, Tensor]) -> Tensor:
        """The last hidden states (n, length, width), before pooling."""
        ids = {name: self._on_device(tokens[name]) for name in ("input_ids", "token_type_ids") if name in tokens}
        mask = self._on_device(tokens["attention_mask"])
        if not self.packs:
            return self.backbone(**ids, **masking(self.backbone, mask)).last_hidden_state
        return encode_packed(self.backbone, ids, mask, self._packing(tokens), _first_position(self.backbone))

    def _packing(self, tokens: Mapping[str, Tensor]) -> Packing:
        return Packing(*map(self._on_device, Packing.of(tokens["attention_mask"].cpu())))

    def _on_device(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.backbone.device)


def _config_and_tokenizer(settings: sections.Text, captions: Iterable[str]) -> tuple[Any, Any]:
    name, is_folder = settings.name, Path(settings.name).is_dir()
    if settings.vocabulary_size and name in CONFIG_MAPPING and not is_folder:
        config = AutoConfig.for_model(name)
    else:
        config = published_config(name)
        if any(kind.endswith("T5EncoderModel") for kind in config.architectures or ()):
            config.is_encoder_decoder = False
    config = _with_options(config, settings)
    if not settings.vocabulary_size:
        return config, load_tokenizer(name)
    tokenizer = learn_tokenizer(captions, settings.vocabulary_size, for_clip=config.model_type.startswith("clip"))
    config.update({"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id})
    config.update({"bos_token_id": tokenizer.cls_token_id, "eos_token_id": tokenizer.sep_token_id})
    return config, tokenizer


def _with_options(config: Any, settings: sections.Text) -> Any:
    """Of a CLIP's configuration, it changes that of the text half."""
    own, options = getattr(config, "text_config", config), without_nulls(settings.options)
    if settings.dropout is not None:
        rates = [k for k, v in own.to_dict().items() if _DROPOUT.search(k) and type(v) in (int, float)]
        options = dict.fromkeys(rates, settings.dropout) | options
    if own is config:
        return with_options(config, options, "text.options")
    config.text_config = with_options(own, options, "text.options")
    return config


def _positions(network: Any) -> int:
    config = getattr(network.config, "text_config", network.config)
    declared = getattr(config, "max_position_embeddings", None) or -1
    return 2**31 if declared < 0 else declared - _first_position(network)


def _first_position(network: Any) -> int:
    """The first position id. RoBERTa and its kin number their positions from after the padding index."""
    table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1
