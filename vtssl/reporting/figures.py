"""A result's metrics and the sentences about them, as both the terminal and the report show them."""

from typing import NamedTuple

from vtssl.evaluation.base import evaluation
from vtssl.evaluation.bootstrap import suffixed
from vtssl.evaluation.stored import is_start
from vtssl.storage.runs import SPLITS, Result

UNCHECKED = (
    "An earlier vtssl stored these results. Whether the weights or the images have changed since then cannot be known, "
    "and images that the model had trained on were not left out. `vtssl evaluate` scores them again."
)
_LOWER_IS_BETTER = ("perplexity", "hamming_loss")
_FORMS = {"micro_roc_auc": ".3f", "mean_average_precision": ".3f", "cider": ".2f", "perplexity": ",.1f"}


class Figure(NamedTuple):
    key: str
    title: str
    value: float
    low: float | None
    high: float | None
    baseline: float | None
    start: float | None
    """The figure of the starting weights."""
    change_low: float | None
    change_high: float | None
    """The paired interval of what training added to it."""

    @property
    def change(self) -> str:
        return signed_interval(self.change_low, self.change_high)

    @property
    def sign(self) -> int:
        """1 if it is clearly better than the start's, -1 if it is clearly worse, and otherwise 0."""
        if self.change_low is None or self.change_high is None:
            return 0
        return ((self.change_low > 0) - (self.change_high < 0)) * (-1 if self.key in _LOWER_IS_BETTER else 1)


def figure_of(result: Result, key: str, title: str) -> Figure:
    """If the model is its start, that has no figure of its own."""
    own = (suffixed(key, "low"), suffixed(key, "high"), f"baseline_{key}")
    start = (f"start_{key}", suffixed(f"change_{key}", "low"), suffixed(f"change_{key}", "high"))
    return Figure(key, title, result[key], *map(result.get, own), *map(({} if is_start(result) else result).get, start))


def formatted(key: str, value: float) -> str:
    """A figure as a sentence gives it."""
    return format(value, _FORMS.get(key, ".1%"))


def figures(name: str, result: Result) -> list[Figure]:
    """The metrics of an evaluation's result: first those of all the data, then those of each group."""
    groups = {f"/{group}": f" of {group} ({count:,})" for group, count in parts(result, "texts").items()}
    groups |= {f"/{kind}": f", by {kind} ({count:,})" for kind, count in parts(result, "queries").items()}
    return [
        figure_of(result, key + group, title + of_group)
        for group, of_group in ({"": ""} | groups).items()
        for key, title in evaluation(name).metrics.items()
        if key + group in result and key not in evaluation(name).details
    ]


def parts(result: Result, key: str) -> Result:
    """The values of all `<key>/<part>`, by their parts."""
    return {name.removeprefix(f"{key}/"): value for name, value in result.items() if name.startswith(f"{key}/")}


def signed_interval(low: float | None, high: float | None) -> str:
    return "" if low is None else f"{low:+.3f} to {high:+.3f}"


def unit(result: Result) -> str:
    return "texts" if "texts" in result else "images"


def split_name(result: Result) -> str:
    return SPLITS[result.get("split", "val")]


def counts(name: str, result: Result) -> str:
    unreadable = result.get("unreadable_images", 0) + result.get("unreadable_train_images", 0)
    split = split_name(result)
    shots = f" The labels are of the first {result['shots']} of each {split} class." if result.get("shots") else ""
    left_out = f" {unreadable} unreadable images were left out." if unreadable else ""
    notes = "".join(f" {note}" for note in overlap_notes(result))
    words = {"unit": unit(result), "count": result[unit(result)], "train_count": result.get(f"train_{unit(result)}")}
    return evaluation(name).counts.format_map({**result, **words, "split": split}) + shots + left_out + notes


def overlap_notes(result: Result) -> list[str]:
    """Sentences on the examples that training has seen, or may have."""
    notes, things = list(filter(None, [result.get("unknown_training")])), unit(result)
    if result.get("exact_copies_only"):
        notes.append("Of some training images, only exact copies can be recognised, and not resized ones.")
    if left_out := result.get("left_out"):
        notes.append(f"{left_out:,} {things} that had been trained on were left out of the scores.")
    if result.get("allow_overlap"):
        notes.append(f"data.allow_overlap is set, and {result['trained_on']:,} of these {things} had been trained on.")
    if shared := result.get("also_in_validation"):
        notes.append(f"{shared:,} of these {things} are validation {things} too, and may have chosen the model.")
    return notes


def leans(result: Result) -> dict[str, float | None]:
    """The words' biases, from the highest to the lowest, and then the words that the tower does not know."""
    return dict(sorted(parts(result, "lean").items(), key=lambda item: 2 if item[1] is None else -item[1]))


def start_leans(result: Result) -> dict[str, float | None]:
    return {} if is_start(result) else parts(result, "start_lean")


def lean_note(result: Result) -> str:
    return f"+1 is {', '.join(result['towards'])}, and -1 is {', '.join(result['away_from'])}."


def class_precisions(linear: Result) -> dict[str, float]:
    """The average precision of each class that has a positive, best first. Of over 100, only both ends."""
    found = {name: ap for name, ap in parts(linear, "average_precision").items() if ap is not None}
    ranked = sorted(found.items(), key=lambda item: -item[1])
    return dict(ranked if len(ranked) <= 100 else ranked[:20] + ranked[-20:])


def classes_note(linear: Result) -> str:
    classes, absent, shown = linear["classes"], linear["classes_without_positives"], len(class_precisions(linear))
    split = split_name(linear)
    left_out = f"{absent} of {classes} classes are not in the {split} set, and are left out. " if absent else ""
    cut = f"These are the best and the worst {shown // 2}; linear.json has all." if shown < classes - absent else ""
    return (left_out + cut).strip()
