"""A text tower's tokenizer as a tokenizer.json, which gives the same tokens with the tokenizers library alone."""

import re
import string
from importlib import import_module
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from vtssl.network.towers.open_clip_halves import OpenClipTextTower
from vtssl.network.towers.text import TextTower

_LOWER = normalizers.Lowercase()
_NO_PUNCTUATION = normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), "")
_SINGLE_SPACES = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
_NO_UNDERSCORES = normalizers.Replace("_", " ")
# open_clip's cleaning functions, by their names.
_CLEANING: dict[str, list[Any]] = {
    "_clean_whitespace": [],
    "_clean_whitespace_underscore": [_NO_UNDERSCORES],
    "_clean_lower": [_LOWER],
    "_clean_canonicalize": [_NO_UNDERSCORES, _NO_PUNCTUATION, _LOWER],
}
_WORDS_OF_CLIP = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def obstacle(tower: TextTower) -> str | None:
    inner = tower.tokenizer.inner
    if not isinstance(tower, OpenClipTextTower):
        is_known = _has_json(inner)
    elif hasattr(inner, "tokenizer"):
        is_known = _has_json(inner.tokenizer) and not (inner.tokenizer_mode or inner.strip_sep_token)
    else:
        is_known = hasattr(inner, "bpe_ranks") and not inner.reduction_fn
    return None if is_known else f"this {type(inner).__name__}, which no tokenizer.json can stand for"


def plain_tokenizer(tower: TextTower) -> Tokenizer:
    """It cuts and pads as the tower does."""
    inner, most = tower.tokenizer.inner, tower.tokenizer.max_length
    named = getattr(inner, "tokenizer", inner) if isinstance(tower, OpenClipTextTower) else inner
    plain = _of_clip(named) if hasattr(named, "bpe_ranks") else _of_transformers(named)
    if isinstance(tower, OpenClipTextTower):
        steps = [*_as_ftfy(), *_CLEANING[inner.clean_fn.__name__], *_SINGLE_SPACES]
        plain.normalizer = normalizers.Sequence(steps + ([] if plain.normalizer is None else [plain.normalizer]))
    pad = named.pad_token_id or 0
    plain.enable_truncation(most, direction=getattr(named, "truncation_side", "right"))
    length, side = most if has_one_length(tower) else None, getattr(named, "padding_side", "right")
    plain.enable_padding(direction=side, pad_id=pad, pad_token=plain.id_to_token(pad), length=length)
    return plain


def has_one_length(tower: TextTower) -> bool:
    return tower.tokenizer(["a"])["input_ids"].shape[1] == tower.tokenizer.max_length


def _has_json(inner: Any) -> bool:
    return hasattr(inner, "backend_tokenizer") or type(inner).__name__ == "SiglipTokenizer"


def _of_transformers(inner: Any) -> Tokenizer:
    if hasattr(inner, "backend_tokenizer"):
        return Tokenizer.from_str(inner.backend_tokenizer.to_str())
    # SigLIP's is written in Python around SentencePiece. Its published tokenizer.json keeps the signs < > and /.
    proto = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(
        inner.sp_model.serialized_model_proto()
    )
    pieces = [(own.piece, own.score) for own in proto.pieces]
    plain = Tokenizer(models.Unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback))
    steps = [normalizers.Replace("▁", " "), *[_LOWER] * inner.do_lower_case, _NO_PUNCTUATION, *_SINGLE_SPACES]
    if table := proto.normalizer_spec.precompiled_charsmap:
        steps += [normalizers.Precompiled(table), *_SINGLE_SPACES]
    plain.normalizer, plain.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Metaspace()
    plain.post_processor = processors.TemplateProcessing("$A end", special_tokens=[("end", inner.eos_token_id)])
    return plain


def _of_clip(inner: Any) -> Tokenizer:
    plain = Tokenizer(models.BPE(inner.encoder, list(inner.bpe_ranks), end_of_word_suffix="</w>"))
    words = pre_tokenizers.Split(Regex(f"(?i){_WORDS_OF_CLIP}"), "removed", invert=True)
    plain.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    ends = [("start", inner.sot_token_id), ("end", inner.eot_token_id)]
    plain.post_processor = processors.TemplateProcessing("start $A end", special_tokens=ends)
    return plain


def _as_ftfy() -> list[normalizers.Normalizer]:
    """What ftfy does to single characters, such as curly quotes and ligatures. It also mends mojibake; this cannot."""
    from ftfy import chardata, fix_text

    odd = [*chardata.LIGATURES, *chardata.WIDTH_MAP, *chardata.CONTROL_CHARS, 0x2BC, *range(0x2018, 0x2020)]
    changed = {own: fixed for own in map(chr, odd) if (fixed := fix_text(own)) != own}
    return [*(normalizers.Replace(own, fixed) for own, fixed in changed.items()), normalizers.NFC()]
