"""Lower case for models that were trained on it. transformers does not give it to SigLIP 2, for one."""

import json
from typing import Any

from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast

from vtssl.network.towers.hub import fetch
from vtssl.network.towers.layouts import Place

_KEPT = ("model_max_length", "model_input_names", "padding_side", "truncation_side", "extra_special_tokens")


def in_its_case(inner: Any, place: Place) -> Any:
    """The tokenizer that was loaded from `place`, in lower case if its files ask for that."""
    asks = is_lower_case(inner) or (inner.is_fast and not _lowers(inner) and _has_lowercase_step(place))
    return lower_cased(inner) if asks else inner


def lower_cased(inner: Any) -> Any:
    """A tokenizer that lower-cases, also once it is saved. One written in Python can only carry the request."""
    if inner.is_fast and _lowers(inner):
        return inner
    if not inner.is_fast:
        inner.init_kwargs["do_lower_case"] = vars(inner)["do_lower_case"] = True
        return inner
    backend = inner.backend_tokenizer
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    # A model's own class would build its normalizer anew on every load. This one reads tokenizer.json as it is.
    kept = {key: getattr(inner, key) for key in _KEPT} | inner.special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=backend, do_lower_case=True, **kept)


def is_lower_case(inner: Any) -> bool:
    """Whether the tokenizer's configuration asks for lower case."""
    return bool(inner.init_kwargs.get("do_lower_case"))


def _lowers(inner: Any) -> bool:
    normalizer = inner.backend_tokenizer.normalizer
    return normalizer is not None and "A" not in normalizer.normalize_str("A")


def _has_lowercase_step(place: Place) -> bool:
    """A sentence-transformers model's do_lower_case leaves no other trace when its tokenizer is saved."""
    file = fetch(place.name, place.path("tokenizer.json"))
    normalizer = (json.loads(file.read_bytes()).get("normalizer") if file else None) or {}
    return {"type": "Lowercase"} in normalizer.get("normalizers", [normalizer])
