"""Word vectors as the text tower. They are wrapped as a transformers model, so that they are stored like one."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import tokenizers
import torch
from tokenizers import models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.modeling_outputs import BaseModelOutput

from vtssl.console import log
from vtssl.errors import InputError, first_line, needs_extra
from vtssl.network.towers.base import without_nulls
from vtssl.network.towers.text import TextTower
from vtssl.settings.config import Config

# Token 0, for padding and for unknown words. The space keeps it apart from every word of a file.
_NO_WORD = "[NO WORD]"


class WordVectorsConfig(PreTrainedConfig):
    model_type = "vtssl_word_vectors"
    vocab_size: int = 1
    hidden_size: int = 1


class WordVectors(PreTrainedModel):
    config_class = WordVectorsConfig

    def __init__(self, config: WordVectorsConfig) -> None:
        super().__init__(config)
        self.vectors = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=0)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.vectors

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        """The vectors, scaled so that the mean over a text's tokens is the mean of its known words."""
        known = (input_ids != 0).sum(dim=1).clamp(min=1)
        states = self.vectors(input_ids) * attention_mask.sum(dim=1)[:, None, None] / known[:, None, None]
        return BaseModelOutput(last_hidden_state=states)


AutoConfig.register(WordVectorsConfig.model_type, WordVectorsConfig)
AutoModel.register(WordVectorsConfig, WordVectors)


class WordVectorTower(TextTower):
    """The mean of the vectors of a text's known words, whatever text.pooling says."""

    library = None

    def __init__(self, network: Any, tokenizer: Any, max_length: int, pooling: str = "mean") -> None:
        super().__init__(network, tokenizer, max_length, "mean")

    @classmethod
    def recognises(cls, config: Config) -> bool:
        return Path(config.text.name).is_file()

    @classmethod
    def stored_as(cls, description: dict[str, Any], folder: Path) -> bool:
        return json.loads((folder / "config.json").read_bytes())["model_type"] == WordVectorsConfig.model_type

    @classmethod
    def build(cls, config: Config, captions: Iterable[str]) -> Self:
        if others := ", ".join(sorted(without_nulls(config.text.options).keys() - {"words"})):
            log.warning(f"The only option of word vectors is `words`, so these are not applied: {others}.")
        keyed = read_vectors(Path(config.text.name), config.text.options.get("words"))
        network = WordVectors(WordVectorsConfig(vocab_size=len(keyed) + 1, hidden_size=keyed.vector_size))
        with torch.no_grad():
            network.vectors.weight[0], network.vectors.weight[1:] = 0, torch.from_numpy(keyed.vectors)
        words = word_splitter(keyed.index_to_key)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token=_NO_WORD, unk_token=_NO_WORD)
        return cls(network, tokenizer, config.text.max_length)


def word_splitter(known: list[str]) -> tokenizers.Tokenizer:
    """A tokenizer that splits into words. It lower-cases them, unless many of the `known` ones have capitals."""
    splitter = tokenizers.Tokenizer(models.WordLevel({word: i for i, word in enumerate([_NO_WORD, *known])}, _NO_WORD))
    cased = sum(word.istitle() for word in known) > len(known) / 20
    splitter.normalizer = normalizers.Sequence([normalizers.NFC(), *([] if cased else [normalizers.Lowercase()])])
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    # So that an empty text has a token too.
    splitter.post_processor = processors.TemplateProcessing(
        single="$A end", special_tokens=[{"id": "end", "ids": [0], "tokens": [_NO_WORD]}]
    )
    return splitter


def is_binary(path: Path) -> bool:
    return ".bin" in (suffix.lower() for suffix in path.suffixes[-2:])


def read_vectors(path: Path, most: int | None = None) -> Any:
    """The first `most` vectors of a word2vec file, as gensim's KeyedVectors."""
    with needs_extra("word2vec"):
        from gensim.models import KeyedVectors
    try:
        keyed = KeyedVectors.load_word2vec_format(str(path.resolve()), binary=is_binary(path), limit=most)
        if not (len(keyed) and keyed.vector_size and torch.from_numpy(keyed.vectors).isfinite().all()):
            raise ValueError("it is empty, or has numbers that are not finite")
    except (ValueError, EOFError, OSError, TypeError) as error:
        raise InputError(
            f"{path} is not in the word2vec format ({first_line(error)}). That is UTF-8 with no byte-order mark: a "
            "line with the numbers of words and of dimensions, then a word and its vector a line. A .bin is binary."
        ) from None
    # gensim passes over a repeated word, and leaves an empty row for it.
    return keyed.vectors_for_all(filter(None, keyed.index_to_key)) if None in keyed.index_to_key else keyed
