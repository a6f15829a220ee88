"""Whether an English model reads the captions, and the multilingual one that takes its place if it does not."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vtssl.console import log
from vtssl.data.records import Strings, Warn
from vtssl.network.towers.hub import explained
from vtssl.network.towers.networks import quiet
from vtssl.network.towers.tokenizer import Tokenizer, load_tokenizer
from vtssl.settings.config import Config
from vtssl.settings.schema import Layer


class Multilingual(NamedTuple):
    name: str
    tokens_for_a_letter: float
    """The English model takes about 0.25 for English. From this many on, the captions count as foreign."""


# For each English model that a preset names, one that reads some fifty languages or more.
MULTILINGUAL = {
    "google/siglip-base-patch16-224": Multilingual("google/siglip2-base-patch16-224", 0.45),
    "sentence-transformers/all-MiniLM-L6-v2": Multilingual(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 0.32
    ),
}
_CAPTIONS_TRIED, _LONGEST = 1000, 512
# A handful of class names, which may well be abbreviations, show no language.
_FEWEST_WORDS = 12
_WORD = re.compile(r"(?<!\w)[^\W\d_]+(?!\w)")


def reader_of(captions: Strings, config: Config, users: Layer, warn: Warn) -> Layer:
    """The setting that names another model, if the captions need one and it is not among the `users` own."""
    key, name = ("init", config.init) if config.init else ("text.name", config.text.name)
    if name not in MULTILINGUAL or not config.text.pretrained:
        return {}
    with explained(key, name, "Check the name."), quiet():
        tokenizer = Tokenizer(load_tokenizer(name), _LONGEST)
    (other, most), step = MULTILINGUAL[name], max(1, len(captions) // _CAPTIONS_TRIED)
    if reads(tokenizer, [captions[index] for index in range(0, len(captions), step)], most):
        return {}
    problem = f"{name} reads English, and many of the captions seem to be in another language."
    if key in users:
        warn(f"{problem} --{key} {other} would probably do better.")
        return {}
    log.info(f"{problem} So the run starts from {other}. To keep the other, pass --{key} {name}.")
    return {key: other}


def reads(tokenizer: Tokenizer, captions: Sequence[str], tokens_for_a_letter: float) -> bool:
    """By the words alone, since codes and numbers take many tokens in any language."""
    texts = [" ".join(_WORD.findall(caption)) for caption in captions]
    counts, letters = tokenizer.count(texts), sum(len(text) - text.count(" ") for text in texts)
    is_broken_up = counts.tokens > tokens_for_a_letter * letters and len(set(" ".join(texts).split())) >= _FEWEST_WORDS
    return not (counts.problem() or is_broken_up)
