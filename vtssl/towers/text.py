"""The text tower: any transformers model, or word vectors."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel

from vtssl.console import log
from vtssl.errors import InputError, did_you_mean
from vtssl.kernels.unpadded import Packing, allow_packing, encode_packed
from vtssl.settings import sections
from vtssl.towers import word_vectors
from vtssl.towers.base import Tower, dropout_options, without_nulls
from vtssl.towers.hub import check_reachable, explained
from vtssl.towers.tokenizer import Tokenizer, learn_tokenizer, load_tokenizer

_REMEDY = "Name a transformers text model or its folder, and check text.options."
_PROVENANCE = ("_name_or_path", "architectures", "dtype")
_DROPOUT = re.compile(r"dropout|pdrop|layerdrop")
# Through these keys a configuration can name code to download and run.
_NAMES_CODE = re.compile(r"implementation|auto_map|quantization|kernel_config|use_kernels")


class TextTower(Tower):
    """Takes what its `tokenizer` returns: input_ids and attention_mask, each (n, length), on any device."""

    def __init__(self, network: Any, tokenizer: Any, max_length: int, pooling: str) -> None:
        super().__init__()
        self.network_config = network.config
        self.backbone = network.get_encoder() if network.config.is_encoder_decoder else network
        self.tokenizer = Tokenizer(tokenizer, min(max_length, _positions(network)))
        self.pooling = pooling
        self.packs = allow_packing(self.backbone)
        self._measure()

    @classmethod
    def build(cls, settings: sections.Text, captions: Iterable[str]) -> Self:
        if Path(settings.name).is_file():
            return cls(*word_vectors.build(settings), settings.max_length, "mean")
        with explained("text.name", settings.name, _REMEDY), quiet():
            config, tokenizer = _config_and_tokenizer(settings, captions)
            network = _pretrained(settings.name, config) if settings.pretrained else untrained(config)
            return cls(network, tokenizer, settings.max_length, settings.pooling)

    @classmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        stored = json.loads((folder / "config.json").read_bytes())
        with quiet():
            config = AutoConfig.for_model(**{k: v for k, v in stored.items() if not _NAMES_CODE.search(k)})
            tokenizer = load_tokenizer(str(folder), local_files_only=True)
            return cls(untrained(config), tokenizer, description["max_length"], description["pooling"])

    def restarted(self, settings: sections.Text) -> Self:
        """A run's tower, as the start of another run."""
        config = self.plain_config()
        settings = replace(settings, options=dropout_options(settings.options, config.to_dict(), "text.options"))
        pooling = "mean" if self.averages_words else settings.pooling
        if pooling != self.pooling:
            log.warning(f"{settings.name} was trained with text.pooling {self.pooling}, and it is now {pooling}.")
        with explained("text.name", settings.name, "Check text.options."), quiet():
            network = untrained(_with_options(config, settings))
            tower = type(self)(network, self.tokenizer.inner, settings.max_length, pooling)
            tower.load_state_dict(self.state_dict())
        return tower

    @property
    def averages_words(self) -> bool:
        return isinstance(self.backbone, word_vectors.WordVectors)

    def plain_config(self) -> Any:
        """A copy, without the packed attention."""
        return type(self.network_config).from_dict(self.network_config.to_dict())

    def describe(self, folder: Path) -> dict[str, Any]:
        self.network_config.save_pretrained(folder)
        self.tokenizer.inner.save_pretrained(folder)
        return {"max_length": self.tokenizer.max_length, "pooling": self.pooling}

    def example(self) -> dict[str, Tensor]:
        return self.tokenizer(["a dog", "two dogs on a beach"])

    def checkpoint_activations(self) -> None:
        with explained("text.name", self.network_config.model_type, "Turn train.checkpoint_activations off."):
            # transformers renamed it.
            enable = getattr(self.backbone, "activation_checkpointing_enable", None)
            (enable or self.backbone.gradient_checkpointing_enable)({"use_reentrant": False})

    def compile_backbone(self) -> None:
        # Every batch has its own number of tokens, and a graph for each would never stop compiling.
        self.backbone.compile(dynamic=True)

    def identity(self) -> list[object]:
        tokenizer = self.tokenizer.inner.get_vocab()
        sample = self.tokenizer(["Ünïcode, CASE and [SEP]"])["input_ids"].tolist()
        config = {key: value for key, value in self.network_config.to_dict().items() if key not in _PROVENANCE}
        return [sorted(config.items()), sorted(tokenizer.items()), sample, self.tokenizer.max_length, self.pooling]

    def forward(self, tokens: Mapping[str, Tensor]) -> Tensor:
        states = self.states(tokens)
        if self.pooling == "first":
            return states[:, 0]
        weights = self._on_device(tokens["attention_mask"])[..., None]
        weights = weights.to(torch.promote_types(states.dtype, torch.float32))
        return (states * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1)

    def states(self, tokens: Mapping[str, Tensor]) -> Tensor:
        """(n, length, width), before the pooling."""
        ids = {name: self._on_device(tokens[name]) for name in ("input_ids", "token_type_ids") if name in tokens}
        mask = self._on_device(tokens["attention_mask"])
        if not self.packs:
            return self.backbone(**ids, attention_mask=mask).last_hidden_state
        packing = Packing(*map(self._on_device, Packing.of(tokens["attention_mask"].cpu())))
        return encode_packed(self.backbone, ids, mask, packing, _first_position(self.backbone))

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.backbone.device, non_blocking=True)


def build_tokenizer(settings: sections.Text, captions: Iterable[str]) -> Tokenizer:
    """The one that the tower would have, without fetching its weights."""
    if Path(settings.name).is_file():
        return TextTower.build(settings, captions).tokenizer
    with explained("text.name", settings.name, _REMEDY), quiet():
        config, tokenizer = _config_and_tokenizer(settings, captions)
        with torch.device("meta"):
            return Tokenizer(tokenizer, min(settings.max_length, _positions(untrained(config))))


def _config_and_tokenizer(settings: sections.Text, captions: Iterable[str]) -> tuple[Any, Any]:
    name, is_folder = settings.name, Path(settings.name).is_dir()
    if settings.vocabulary_size and name in CONFIG_MAPPING and not is_folder:
        config = AutoConfig.for_model(name)
    else:
        if not is_folder:
            check_reachable("text.name", name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = _with_options(config, settings)
    if not settings.vocabulary_size:
        return config, load_tokenizer(name)
    tokenizer = learn_tokenizer(captions, settings.vocabulary_size)
    config.update({"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id})
    config.update({"bos_token_id": tokenizer.cls_token_id, "eos_token_id": tokenizer.sep_token_id})
    return config, tokenizer


def _with_options(config: Any, settings: sections.Text) -> Any:
    options = without_nulls(settings.options)
    for name in options:
        if not hasattr(config, name):
            hint = did_you_mean(name, config.to_dict())
            raise InputError(f"text.options sets {name}, which {config.model_type} does not have.{hint}")
    if settings.dropout is not None:
        rates = [k for k, v in config.to_dict().items() if _DROPOUT.search(k) and type(v) in (int, float)]
        options = dict.fromkeys(rates, settings.dropout) | options
    # Built anew, so that what follows from an option is derived again and checked now, not at the first save.
    kept = {
        key: value
        for key, value in config.to_dict().items()
        if key != "layer_types" or "num_hidden_layers" not in options
    }
    return type(config).from_dict(kept | options) if options else config


def untrained(config: Any) -> Any:
    return AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _pretrained(name: str, config: Any) -> Any:
    # The stored dtype, often half precision, would be the default.
    network, loading = AutoModel.from_pretrained(
        name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise InputError(
            f"{name} has no weights for {missing[0]} and {len(missing) - 1} more. "
            "Check text.options, or set --text.pretrained false."
        )
    return network


def _positions(network: Any) -> int:
    declared = getattr(network.config, "max_position_embeddings", None) or -1
    return 2**31 if declared < 0 else declared - _first_position(network)


def _first_position(network: Any) -> int:
    """RoBERTa and its kin number their positions from after the padding index."""
    table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


@contextmanager
def quiet() -> Iterator[None]:
    """transformers prints a bar, and a table of the pretraining heads that an encoder does not load."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
