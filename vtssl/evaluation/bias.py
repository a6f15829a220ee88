"""The bias of words along a direction such as she - he (Bolukbasi et al., 2016)."""

import re

from torch.nn import functional as F

from vtssl.errors import InputError
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.network.model import Model
from vtssl.settings.sections import Probe
from vtssl.storage.runs import Result


class BiasDirection(Evaluation):
    title, needs_data = "Bias of words", False
    metrics = {"lean": "Bias"}

    def applies(self, context: Context) -> bool:
        return bool(context.config.probe.words)

    def run(self, context: Context) -> Result:
        return score_bias(context.model, context.config.probe)


def score_bias(model: Model, probe: Probe) -> Result:
    """Each word's cosine with the direction, or None for a word that the vocabulary lacks.

    Both are taken from the direction's midpoint, since all of a tower's features share an offset that is no bias.
    """
    knows = model.needed_text_tower().tokenizer.knows
    words, pairs = _listed(probe.words or ""), [_ends(pair) for pair in _listed(probe.direction)]
    if not words or not pairs:
        raise InputError("probe.words and probe.direction each need words, such as 'nurse, pilot' and 'she - he'.")
    if unknown := [word for pair in pairs for word in pair if not knows(word)]:
        raise InputError(f"probe.direction has {unknown[0]!r}, which the tower's vocabulary lacks.")
    first, second = (model.encode_texts(end).mean(dim=0) for end in zip(*pairs, strict=True))
    if first.allclose(second):
        raise InputError(f"The two ends of probe.direction, {probe.direction}, have the same features.")
    leans = F.cosine_similarity(model.encode_texts(words) - (first + second) / 2, (first - second)[None]).tolist()
    figures = {f"lean/{word}": lean if knows(word) else None for word, lean in zip(words, leans, strict=True)}
    return {"towards": [pair[0] for pair in pairs], "away_from": [pair[1] for pair in pairs]} | figures


def _listed(text: str) -> list[str]:
    return list(filter(None, map(str.strip, re.split("[,\n]", text))))


def _ends(pair: str) -> list[str]:
    # A dash without spaces may be a word's own, as in "ex-wife - ex-husband".
    for dash in (r"\s+[-\u2013\u2014\u2212]\s+", r"\s*[-\u2013\u2014\u2212]\s*"):
        if len(ends := re.split(dash, pair)) == 2 and all(ends):
            return ends
    raise InputError(f"probe.direction has {pair!r}, where it needs two words with a minus between, such as she - he.")
