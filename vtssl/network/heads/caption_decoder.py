"""The caption decoder, R in eq. 2: a GPT-2 that attends to an image's features, and predicts its caption's tokens."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel

from vtssl.errors import InputError
from vtssl.network.heads.predictor import IGNORED, at_targets
from vtssl.network.towers.base import without_nulls
from vtssl.network.towers.hub import explained
from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.modes import evaluating
from vtssl.network.towers.networks import load_network, published_config, quiet, stored_config, with_options
from vtssl.network.towers.tokenizer import encodable, learn_tokenizer, load_tokenizer
from vtssl.runtime.devices import send
from vtssl.runtime.kernels.unpadded import masking
from vtssl.settings.config import Config

_SMALL = {"n_embd": 256, "n_layer": 2, "n_head": 4}
_MOST_TOKENS = 8192
_BEAMS = 3


class CaptionTargets(NamedTuple):
    """Turns captions into the tokens to predict. It holds no weights, so loader workers can be given it."""

    tokenizer: Any
    max_length: int
    end: int

    def __call__(self, captions: Sequence[str]) -> Tensor:
        """(captions, length), padded with IGNORED. A caption that is cut has no end token."""
        options = {"add_special_tokens": False, "truncation": True, "max_length": self.max_length}
        rows = self.tokenizer(list(map(encodable, captions)), **options)["input_ids"]
        return pad_sequence([torch.tensor([*row, self.end][: self.max_length]) for row in rows], True, IGNORED)


class CaptionDecoder(nn.Module):
    """`pretrained` names the weights that came with a published model. They train at decoder.lr_scale."""

    def __init__(
        self, tower: ImageTower, network: Any, tokenizer: Any, input: str, max_length: int, pretrained: Sequence[str]
    ) -> None:
        super().__init__()
        self.network, self.input, self.pretrained = network, input, list(pretrained)
        self.tap = GridTap(tower) if input == "grid" else None
        self.image_map = nn.Linear(self.tap.width if self.tap else tower.width, network.config.n_embd)
        tokenizer.split_special_tokens = True  # A caption that says "<|endoftext|>" means those characters.
        start, end = network.config.bos_token_id, network.config.eos_token_id
        self.targets = CaptionTargets(tokenizer, min(max_length, network.config.n_positions - 1), end)
        lengths = {"min_new_tokens": 1, "max_new_tokens": self.targets.max_length}
        tokens = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": end}
        # A decoder that has seen few captions would write "a kitchen with a kitchen".
        search = {"num_beams": _BEAMS, "early_stopping": True, "no_repeat_ngram_size": 2}
        network.generation_config = GenerationConfig(**lengths, **tokens, **search)

    @classmethod
    def build(cls, tower: ImageTower, config: Config, captions: Iterable[str]) -> Self:
        """The starting weights. `captions` are read only to train a tokenizer."""
        name, dropout = config.decoder.name, config.text.dropout
        options = {} if dropout is None else dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
        if config.decoder.input == "features":  # They are a single key, and to drop it would hide the image.
            options["attn_pdrop"] = 0.0
        options |= without_nulls(config.decoder.options) | {"add_cross_attention": True}
        with explained("decoder.name", name or "unset", "Check it, and decoder.options."), quiet():
            found = _published(name, options) if name else _new(captions, config.text.max_length, options)
        network, tokenizer, pretrained = found
        return cls(tower, network, tokenizer, config.decoder.input, config.text.max_length, pretrained)

    @classmethod
    def restore(cls, tower: ImageTower, description: dict[str, Any], folder: Path) -> Self:
        """The decoder that `describe` described, with weights that are yet to be loaded."""
        with quiet():
            network = GPT2LMHeadModel(stored_config(json.loads((folder / "config.json").read_bytes())))
            return cls(tower, network, load_tokenizer(str(folder)), **description)

    def describe(self, folder: Path) -> dict[str, Any]:
        self.network.config.save_pretrained(folder)
        self.targets.tokenizer.save_pretrained(folder)
        return {"input": self.input, "max_length": self.targets.max_length, "pretrained": self.pretrained}

    def restarted(self, tower: ImageTower) -> Self:
        """This decoder, which a run has trained, on the copy of its tower that another run starts from."""
        targets, trained = self.targets, list(self.state_dict())
        copy = type(self)(tower, self.network, targets.tokenizer, self.input, targets.max_length, trained)
        copy.image_map = self.image_map
        return copy

    def see(self, z: Tensor) -> Tensor:
        """What the decoder attends to, (images, places, n_embd), from the tower's latest output `z`."""
        seen = (self.tap.take() if self.tap else z[:, None]).to(self.image_map.weight.dtype)
        # Towers differ greatly in the size of their outputs.
        return self.image_map(F.layer_norm(seen, seen.shape[2:]))

    def forward(self, seen: Tensor, targets: Tensor) -> Tensor:
        """A row of logits for each target that is not IGNORED. `seen` has a row for each row of `targets`."""
        ids = send(F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=self.network.config.bos_token_id), seen.device)
        # Padding comes last, so the causal mask alone hides it.
        options = masking(self.network, torch.ones_like(ids)) | {"use_cache": False}
        states = self.network.transformer(ids, encoder_hidden_states=seen, **options).last_hidden_state
        return self.network.lm_head(at_targets(states, targets))

    def generate(self, seen: Tensor) -> Tensor:
        """The tokens of a caption for each image, by beam search, as (images, max_length) on the CPU."""
        start = torch.full((len(seen), 1), self.network.config.bos_token_id, device=seen.device)
        with quiet():
            ids = self.network.generate(start, attention_mask=torch.ones_like(start), encoder_hidden_states=seen)
        return F.pad(ids[:, 1:].cpu(), (0, self.targets.max_length + 1 - ids.shape[1]), value=self.targets.end)

    def text(self, ids: Tensor) -> str:
        return " ".join(self.targets.tokenizer.decode(ids.long().tolist(), skip_special_tokens=True).split())


def _new(captions: Iterable[str], max_length: int, options: dict[str, Any]) -> tuple[Any, Any, list[str]]:
    tokenizer = learn_tokenizer(captions, _MOST_TOKENS)
    tokens = {"bos_token_id": tokenizer.cls_token_id, "eos_token_id": tokenizer.sep_token_id}
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=max_length + 1, **tokens, **_SMALL)
    return GPT2LMHeadModel(with_options(config, options, "decoder.options")), tokenizer, []


def _published(name: str, options: dict[str, Any]) -> tuple[Any, Any, list[str]]:
    config = published_config(name)
    if config.model_type != "gpt2":
        raise InputError(
            f"decoder.name is {name}, a {config.model_type}, but must be a GPT-2, such as distilbert/distilgpt2."
        )
    config = with_options(config, options, "decoder.options")
    network, loading = load_network(GPT2LMHeadModel, name, config)
    if missing := sorted(key for key in loading["missing_keys"] if "cross" not in key):
        raise InputError(f"{name} has no weights for {missing[0]}. Check decoder.options.")
    loaded = [f"network.{key}" for key in network.state_dict() if key not in loading["missing_keys"]]
    return network, load_tokenizer(name), loaded


class GridTap:
    """Keeps the grid of the tower's latest pass. Each library returns its own kind of output, so a hook takes it."""

    _output: Any = None

    def __init__(self, tower: ImageTower) -> None:
        if not tower.blocks.modules:
            raise InputError("This image tower has no blocks to take a grid from. Set --decoder.input features.")
        last = tower.blocks.modules[-1]
        self.block = next(name for name, module in tower.backbone.named_modules() if module is last)
        """The block's name in the backbone."""
        self.channels_last = "NHWC" in str(getattr(tower.backbone, "output_fmt", ""))
        last.register_forward_hook(self._keep)
        with evaluating(tower):
            tower(tower.example())
        self.is_map = self._output.ndim == 4
        self.width = self.take().shape[2]

    def take(self) -> Tensor:
        """The grid as (images, places, width)."""
        grid, self._output = self._output, None
        return (grid if self.channels_last or not self.is_map else grid.permute(0, 2, 3, 1)).flatten(1, -2)

    @torch.compiler.disable
    def _keep(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._output = output[0] if isinstance(output, tuple) else output
