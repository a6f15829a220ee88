"""The cloze test (Petroni et al., 2019): a language model fills a blank in each sentence."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from vtssl.console import track
from vtssl.data.sources.readers.column_names import plain
from vtssl.data.sources.readers.table import DELIMITERS, Table
from vtssl.data.sources.readers.text import read_lines
from vtssl.errors import InputError
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.network.heads.language_model import LanguageModel
from vtssl.network.heads.predictor import counted
from vtssl.network.model import Model
from vtssl.settings.config import Config
from vtssl.storage.runs import Result

_AMONG = (1, 5)
_BLANK = re.compile(r"\[MASK\]|<mask>|_{2,}", re.IGNORECASE)
_COLUMNS = ("sentence", "answer", "group")


class Blank(NamedTuple):
    place: str
    before: str
    after: str
    answers: list[str]
    group: str


def read_blanks(path: Path, encoding: str) -> list[Blank]:
    lines = read_lines(path, encoding)
    for above, line in enumerate(lines, start=1):  # noqa: B007
        headers = ((mark, _names(line, mark)) for mark in DELIMITERS)
        if found := next(((mark, names) for mark, names in headers if {"sentence", "answer"} <= set(names)), None):
            break
    else:
        raise InputError(
            f"{path} has no header with the columns sentence and answer. Add one, such as sentence,answer,group."
        )
    delimiter, names = found
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}. Keep one.")
    blanks = []
    for number, cells in Table(lines, delimiter, len(names)).rows(path, names, above + 1):
        if [plain(cell).removesuffix("s") for cell in cells] != names:
            blanks.append(_blank(dict(zip(names, cells, strict=False)), f"{path}, row {number}"))
    if not blanks:
        raise InputError(f"{path} has no sentence below its header.")
    return blanks


def _names(line: str, delimiter: str) -> list[str]:
    return [
        plain(name).removesuffix("s")
        for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _blank(cells: dict[str, str], place: str) -> Blank:
    sentence, answer, group = (" ".join(cells.get(name, "").split()) for name in _COLUMNS)
    parts, answers = _BLANK.split(sentence), list(filter(None, map(str.strip, answer.split("|"))))
    if len(parts) != 2:
        raise InputError(f"{place}: the sentence has {len(parts) - 1} blanks. Mark one, as ___ or [MASK].")
    if not answers:
        raise InputError(f"{place} has no answer.")
    return Blank(place, parts[0], parts[1], answers, group.casefold())


class Cloze(Evaluation):
    title, baseline, counts, needs_data = "Blanks filled", "Commonest answers", "{count:,} sentences.", False
    metrics = {"top1": "Top-1 accuracy", "top5": "Top-5 accuracy"}
    headlines = {"top1": "of the blanks are filled right"}

    def applies(self, context: Context) -> bool:
        if context.config.probe.blanks and not isinstance(context.model.task, LanguageModel):
            raise InputError("probe.blanks needs a language model: a run of --config mlm or causal-lm.")
        return bool(context.config.probe.blanks)

    def run(self, context: Context) -> Result:
        return score_cloze(context.model, context.config, context.processes.is_main)


def score_cloze(model: Model, config: Config, show: bool) -> Result:
    """The accuracy over all blanks, and under keys that end in /<group> that of each group."""
    path = Path(str(config.probe.blanks))
    blanks = read_blanks(path, config.data.encoding)
    with model.inferring():
        filled = [
            min(_rank(model, blank, answer) for answer in blank.answers)
            for blank in track(blanks, "Filling blanks", len(blanks), show=show)
        ]
    ranks, groups = np.array([rank for rank, _ in filled]), np.array([blank.group or "ungrouped" for blank in blanks])
    result = {"data": str(path), "texts": len(blanks)} | _scores(ranks, blanks)
    for group in dict.fromkeys(groups.tolist() if any(blank.group for blank in blanks) else ()):
        rows = np.flatnonzero(groups == group)
        own = _scores(ranks[rows], [blanks[row] for row in rows]) | {"texts": len(rows)}
        result |= {f"{key}/{group}": value for key, value in own.items()}
    rows_shown = [
        {
            "sentence": f"{blank.before}___{blank.after}",
            "answers": blank.answers,
            "group": blank.group,
            "guess": guess,
            "rank": rank,
        }
        for blank, (rank, guess) in zip(blanks, filled, strict=True)
    ]
    return result | {"filled": rows_shown}


def _rank(model: Model, blank: Blank, answer: str) -> tuple[int, str]:
    """The worst rank, from 1, among the answer's tokens, and what the model would put in their place."""
    tower, task = model.needed_text_tower(), cast(LanguageModel, model.task)
    text, start = blank.before + answer + blank.after, len(blank.before)
    tokens = tower.tokenizer.encode([text], return_special_tokens_mask=True, return_offsets_mapping=True)
    starts, ends = tokens["offset_mapping"].unbind(dim=2)
    asked = (starts < start + len(answer)) & (ends > start) & (tokens["special_tokens_mask"] == 0)
    if ends.max() < start + len(answer) or not asked.any():
        raise InputError(
            f"{blank.place}: the blank lies beyond the {tower.tokenizer.max_length} tokens that the model reads."
        )
    if (asked & ~task.eligible(tokens)).any():
        raise InputError(f"{blank.place}: this model reads only what comes before a blank, and nothing does.")
    x, s = task.with_targets(tower, tokens, asked)
    logits, targets = task(tower, x, s)["forward"].cpu(), s["forward"][counted(s["forward"])]
    ranks = (logits >= logits.gather(1, targets[:, None])).sum(dim=1)
    # Guessing "unknown" for a word that the vocabulary lacks is not knowing it.
    unknown = tower.tokenizer.inner.unk_token_id in targets.tolist()
    return logits.shape[1] if unknown else int(ranks.max()), tower.tokenizer.inner.decode(logits.argmax(dim=1)).strip()


def _scores(ranks: np.ndarray, blanks: Sequence[Blank]) -> dict[str, float]:
    """Top-k accuracies, beside a baseline that gives the commonest answers whatever the sentence."""
    scores = bootstrap.with_intervals({f"top{k}": bootstrap.mean(ranks <= k) for k in _AMONG}, len(ranks))
    answers = Counter(answer for blank in blanks for answer in blank.answers)
    for k in _AMONG:
        commonest = {answer for answer, _ in answers.most_common(k)}
        scores[f"baseline_top{k}"] = float(np.mean([not commonest.isdisjoint(blank.answers) for blank in blanks]))
    return scores
