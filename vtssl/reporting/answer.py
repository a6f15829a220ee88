"""What heads the report and the terminal's output: whether the model is better, than what, and by how much."""

import math
import shlex
from collections.abc import Mapping
from typing import NamedTuple, cast

from vtssl.data.sources.trained_on import TrainedOn
from vtssl.evaluation.stored import is_start
from vtssl.formats.files import read_versioned
from vtssl.reporting.figures import Figure, figure_of, formatted, split_name, unit
from vtssl.settings.config import Config, is_run
from vtssl.storage.runs import MODEL_DESCRIPTION, Result, Run, chose_start
from vtssl.training.verdict import beside_teacher, verdict

# The first of these that there is decides, whatever the others say.
_DECIDING = (
    ("classifier", "balanced_accuracy", "balanced accuracy"),
    ("retrieval", "mean_recall", "mean recall"),
    ("retrieval", "text_to_image_r5", "text-to-image recall at 5"),
    ("finetuned", "top1", "accuracy"),
    ("finetuned", "mean_average_precision", "mean average precision"),
    ("pretext", "perplexity", "perplexity"),
    ("linear", "top1", "linear probe's accuracy"),
    ("linear", "mean_average_precision", "linear probe's mean average precision"),
    ("zero_shot", "top1", "zero-shot accuracy"),
    ("neighbours", "top1", "nearest-neighbour accuracy"),
    ("pretext", "top1", "accuracy on its pretext task"),
    ("blanks", "top1", "accuracy on the blanks"),
)
# A bootstrap of fewer groups gives intervals that are far too narrow.
_FEWEST_TO_JUDGE = 10
_TO_DOWNLOAD = "google/siglip-base-patch16-224"
_JUDGEMENTS = {
    1: "This model is better than",
    0: "This model shows no clear difference from",
    -1: "This model is worse than",
}


class Answer(NamedTuple):
    sentence: str
    notes: list[str]
    """Commands in them are between backticks."""
    sign: int = 0


class Start(NamedTuple):
    words: str
    is_published: bool = False


def answer(run: Run, results: Mapping[str, Result]) -> Answer | None:
    """None if nothing has been scored, and validation has not kept the start either."""
    config, kept, is_kept = run.read_config(), run.read_kept(), kept_its_start(run, results)
    name, key, title = next((own for own in _DECIDING if own[1] in results.get(own[0], ())), ("", "", ""))
    if not (name or is_kept):
        return None
    start, result, sign, notes = _start(run, config), results.get(name, {}), 0, []
    figure = figure_of(result, key, title) if name else None
    score = f": its {title} on the {split_name(result)} set is {formatted(key, figure.value)}" if figure else ""
    notes += [beside_teacher(kept)] if "teacher" in kept else []
    if not run.read_launch().has_learned:
        sentence = f"This is {start.words}, with no further training{score}."
        if start.is_published:
            notes.append(f"To compare it with a run of yours, use {_compare(run, str(config.init), 'RUN')}.")
    elif is_kept or figure is None:
        sentence = f"This model is identical to its start, {start.words}{score}."
        notes += [verdict(kept, config.changed({"out": str(run.path)}))] if chose_start(kept) else []
    elif figure.start is None:
        sentence = f"This model has been compared with no other, since its start was not scored{score}."
    elif figure.change_low is None or _independent(result) < _FEWEST_TO_JUDGE:
        why = "too few independent examples" if _independent(result) < _FEWEST_TO_JUDGE else "no stored interval"
        sentence = (
            f"With {why}, there is no telling whether this model is better than its start, {start.words}{score} "
            f"against {formatted(key, figure.start)}."
        )
    else:
        sentence, sign = f"{_JUDGEMENTS[figure.sign]} its start, {start.words}{score} {_gap(figure)}.", figure.sign
        notes += _of_attributes(results.get("attributes", {}))
    # Validation chooses the weights, when to stop, and the ridge of fitted heads. Earlier results have no count.
    has_chosen = (kept and "folds" not in kept) or config.fits_heads
    if name and run.split == "val" and has_chosen and not is_kept and result.get("validated_on") != 0:
        count = result.get("validated_on", math.inf)
        these = f"{count:,} of these" if count < result[unit(result)] else "These"
        test = shlex.join(["vtssl", "evaluate", str(run.path), "--split", "test"])
        test += "" if config.data.test else " --data.test FILE"
        notes.append(f"{these} {unit(result)} chose the model, so its figures may be too good. `{test}` scores others.")
    if config.task.has_retrieval and name and not (start.is_published and (is_kept or _is_compared(run, figure))):
        rival = str(config.init) if start.is_published else _TO_DOWNLOAD
        notes.append(f"To compare it with a model that could be downloaded, use {_compare(run, rival, str(run.path))}.")
    return Answer(sentence, notes, sign)


def kept_its_start(run: Run, results: Mapping[str, Result]) -> bool:
    compared = [result for result in results.values() if "start_weights" in result]
    return all(map(is_start, compared)) if compared else chose_start(run.read_kept())


def _is_compared(run: Run, figure: Figure | None) -> bool:
    return not run.read_launch().has_learned or (figure is not None and figure.start is not None)


def _independent(result: Result) -> int:
    return min(result[key] for key in (unit(result), "groups") if key in result)


def _gap(figure: Figure) -> str:
    start, *ends = cast(tuple[float, ...], (figure.start, figure.change_low, figure.change_high))
    is_share = formatted(figure.key, 0).endswith("%")
    gap, low, high = (f"{100 * value:+.1f}" if is_share else f"{value:+.3f}" for value in (figure.value - start, *ends))
    change = f"a change of {gap}{' points' * is_share} (95% interval {low} to {high})"
    return f"against {formatted(figure.key, start)}, {change}"


def _of_attributes(result: Result) -> list[str]:
    if "change_precision_at_10_low" not in result:
        return []
    figure = figure_of(result, "precision_at_10", "")
    judged = {1: "is better", 0: "shows no clear difference", -1: "is worse"}[figure.sign]
    return [f"Search by attribute {judged}: precision at 10 is {figure.value:.1%} {_gap(figure)}."]


def _compare(run: Run, *models: str) -> str:
    test = ["--split", "test", *([] if run.read_config().data.test else ["--data.test", "FILE"])]
    return f"`{shlex.join(['vtssl', 'compare', *models, *(test if run.split == 'test' else [])])}`"


def _start(run: Run, config: Config) -> Start:
    if not config.init:
        towers = " and ".join(own.name + " from scratch" * (not own.pretrained) for own in config.towers.values())
        if config.teacher and config.fits_heads:
            return Start(f"{towers} with heads fitted to the teacher")
        if config.task.has_retrieval:
            return Start(
                f"{towers} with {'heads fitted to the training pairs' if config.fits_heads else 'random heads'}"
            )
        is_new = config.predictor == "labels" and not any(is_run(own.name) for own in config.towers.values())
        return Start(f"{towers} {'with an untrained classifier' if is_new else 'before this run'}")
    # An export of a run looks like a published model, but for its record of what it has trained on.
    record = TrainedOn.read(run.untrained.model) or (run.published() and TrainedOn.read(Run.at(config.init).path))
    if is_run(config.init) or (record and (record.count or record.unknown)):
        return Start(f"the model of an earlier run ({config.init})")
    stored = run.model / MODEL_DESCRIPTION
    if not (config.task.has_retrieval and (not stored.exists() or read_versioned(stored).get("origin"))):
        return Start(f"the {' and '.join(config.towers)} tower of {config.init}")
    # A file of weights or a folder of adapters is more likely the user's own work than a download.
    path = Run.at(config.init).path
    is_own = path.is_file() or any((path / file).exists() for file in ("adapter_config.json", "params.txt"))
    if is_own or not (record or Run(path).published()):
        return Start(config.init)
    if run.read_kept().get("metric") == "balanced_accuracy":
        return Start(f"{config.init} with the class names alone", True)
    resized = f" at {config.data.image_size} pixels" * (run.read_launch().set_by.get("data.image_size") == "user")
    return Start(f"{config.init}{resized}, a published model that could be downloaded", True)
