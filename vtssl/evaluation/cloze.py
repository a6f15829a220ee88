"""The cloze test (Petroni et al., 2019): a language model fills a blank in each sentence."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from vtssl.console import track
from vtssl.errors import InputError
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.cloze_file import Blank, read_blanks
from vtssl.evaluation.context import Context
from vtssl.network.heads.language_model import LanguageModel
from vtssl.network.heads.predictor import counted
from vtssl.network.model import Model
from vtssl.settings.config import Config
from vtssl.storage.runs import Result

_AMONG = (1, 5)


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
