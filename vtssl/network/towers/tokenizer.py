"""From texts to tokens, with a published vocabulary or one learned from the captions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from vtssl.errors import InputError
from vtssl.network.towers.layouts import layout_of, sentence_settings
from vtssl.network.towers.lower_case import in_its_case, is_lower_case, lower_cased
from vtssl.seeds import stable_hash

_SPECIAL = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
_MOST_UNKNOWN, _MOST_UNREAD = 0.05, 0.01


class Counts(NamedTuple):
    """What a tokenizer makes of some texts."""

    texts: int = 0
    cut: int = 0
    """Texts that are too long."""
    tokens: int = 0
    unknown: int = 0
    unread: int = 0
    """Texts of which most tokens are unknown."""

    def problem(self) -> str | None:
        if self.unknown <= _MOST_UNKNOWN * self.tokens and self.unread <= _MOST_UNREAD * self.texts:
            return None
        return (
            f"{self.unknown / self.tokens:.0%} of the tokens are unknown to the text tower, which cannot read "
            f"{self.unread / self.texts:.0%} of the texts. Choose a model that knows their language, such as "
            "--text.name sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
        )


class Tokenizer:
    """A transformers tokenizer that pads, by default to the longest text. `prompt` goes before each text."""

    prompt = ""

    def __init__(self, inner: Any, max_length: int, fixed_length: bool = False) -> None:
        self.inner, self.max_length, self._padding = inner, max_length, "max_length" if fixed_length else "longest"
        inner.model_max_length = max_length
        if not fixed_length:  # Padding on the left would shift a text's positions with its batch.
            inner.padding_side = "right"
        # A caption that says "[SEP]" means those five characters.
        inner.split_special_tokens = True
        if inner.pad_token is None:
            inner.pad_token = inner.eos_token or inner.unk_token

    def __call__(self, texts: Sequence[str]) -> dict[str, Tensor]:
        return inputs(self.encode([self.prompt + text for text in texts]))

    def encode(self, texts: Sequence[str], seconds: Sequence[str] = (), **more: bool) -> Any:
        """The tokenizer's whole output. `seconds` makes pairs of the texts, and `more` has its return_* arguments."""
        # An empty text would have no token to pool, for a model that adds none of its own.
        firsts, seconds = ([self.cased(text) or " " for text in side] for side in (texts, seconds))
        options = {"truncation": True, "return_tensors": "pt", "return_attention_mask": True}
        return self.inner(firsts, seconds or None, padding=self._padding, **options, **more)

    @property
    def needs_lower_case(self) -> bool:
        """Whether texts must be lower-cased for it, since a tokenizer written in Python has no normalizer to do so."""
        return not self.inner.is_fast and is_lower_case(self.inner)

    def cased(self, text: str) -> str:
        return encodable(text.lower() if self.needs_lower_case else text)

    def knows(self, word: str) -> bool:
        ids = self.inner(self.cased(word), add_special_tokens=False)["input_ids"]
        return bool(ids) and self.inner.unk_token_id not in ids

    def count(self, texts: Sequence[str]) -> Counts:
        options, unknown = {"truncation": True, "max_length": self.max_length + 1}, self.inner.unk_token_id
        # What an empty text gets is left out, since CLIP's end-of-text token is also its unknown one.
        empty, *rows = self.inner(["", *map(self.cased, texts)], **options)["input_ids"]
        lengths = [len(row) - len(empty) for row in rows]
        missed = [row.count(unknown) - empty.count(unknown) for row in rows]
        unread = sum(2 * own > length for own, length in zip(missed, lengths, strict=True))
        return Counts(len(rows), sum(len(row) > self.max_length for row in rows), sum(lengths), sum(missed), unread)


def token_keys(tokens: Mapping[str, Tensor]) -> list[int]:
    """A number for each text, which is the same for texts that a tower cannot tell apart."""
    ids = tokens["input_ids"].numpy()
    masks = tokens["attention_mask"].numpy() != 0 if "attention_mask" in tokens else [slice(None)] * len(ids)
    return [stable_hash(row[mask].tobytes()) for row, mask in zip(ids, masks, strict=True)]


def inputs(tokens: Any) -> dict[str, Tensor]:
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def load_tokenizer(name: str) -> Any:
    place = layout_of(name).holder("tokenizer_config.json", "tokenizer.json")
    inner = AutoTokenizer.from_pretrained(**place.locate(), trust_remote_code=False)
    # For a folder with no tokenizer files, transformers makes one that knows no word.
    if len(inner) <= len(set(inner.all_special_tokens)) + 1:
        raise InputError(f"{name} has no tokenizer files. Save the model's tokenizer there too.")
    return lower_cased(inner) if sentence_settings(name).get("do_lower_case") else in_its_case(inner, place)


def learn_tokenizer(texts: Iterable[str], size: int, for_clip: bool = False) -> Any:
    """Trains a lower-cased byte-level BPE. It covers any script and, unlike WordPiece, trains reproducibly."""
    module = tokenizers.Tokenizer(models.BPE())
    module.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    module.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    module.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        # A CLIP whose end token has the id 2 pools at the highest id instead.
        special_tokens=list(_SPECIAL.values())[:: -1 if for_clip else 1],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    module.train_from_iterator(map(encodable, texts), trainer)
    module.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, module.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    return PreTrainedTokenizerFast(tokenizer_object=module, **_SPECIAL)


def encodable(text: str) -> str:
    """Replaces lone surrogates, on which tokenizers raises. JSON can hold them, as half of an emoji."""
    return text.encode(errors="replace").decode()
