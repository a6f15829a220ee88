"""The figures of each result, with the words that the terminal and the report both use for them."""

from typing import NamedTuple

from vtssl.runs import Result


class Kind(NamedTuple):
    title: str
    baseline: str
    counts: str
    """A sentence, to be filled from the result."""


KINDS = {
    "retrieval": Kind("Retrieval", "Chance", "Among {images:,} validation images and their {captions:,} captions."),
    "zero_shot": Kind(
        "Zero-shot", "Chance", "{images:,} validation images and {classes:,} classes, each as “{prompt}”."
    ),
    "pretext": Kind("Its own task", "Without the input", "{targets:,} targets in {count:,} validation {unit}."),
    "blanks": Kind("Blanks filled", "Commonest answers", "{count:,} sentences."),
    "finetuned": Kind(
        "Fine-tuned",
        "Class frequencies",
        "Tuned on {label_share:.0%} of the labels; scored on {count:,} validation {unit}.",
    ),
    "neighbours": Kind(
        "Nearest neighbour", "Commonest class", "{count:,} validation {unit}, among {train_count:,} labelled {unit}."
    ),
    "linear": Kind(
        "Linear probe",
        "Class frequencies",
        "Fitted on {train_count:,} {unit} with penalty {penalty:.2g}; scored on {count:,} validation {unit}.",
    ),
}
_TITLES = {
    **{f"text_to_image_r{k}": f"Text to image, recall at {k}" for k in (1, 5, 10)},
    **{f"image_to_text_r{k}": f"Image to text, recall at {k}" for k in (1, 5, 10)},
    "perplexity": "Perplexity",
    "top1": "Top-1 accuracy",
    "top5": "Top-5 accuracy",
    "sentences_top1": "Pairs of sentences judged right",
    "micro_roc_auc": "Micro ROC-AUC",
    "micro_roc_auc_thresholded": "Micro ROC-AUC, thresholded",
    "hamming_loss": "Hamming loss",
    "subset_accuracy": "Subset accuracy",
    "mean_average_precision": "Mean average precision",
}


class Figure(NamedTuple):
    key: str
    title: str
    value: float
    low: float | None
    high: float | None
    baseline: float


def figures(result: Result) -> list[Figure]:
    """Those of the whole, then those of each group."""
    groups = {key[5:]: f" of {key[6:]} ({count:,})" for key, count in result.items() if key.startswith("texts/")}
    return [
        Figure(
            key + group,
            title + of_group,
            result[key + group],
            result.get(f"{key}_low{group}"),
            result.get(f"{key}_high{group}"),
            result[f"baseline_{key}{group}"],
        )
        for group, of_group in ({"": ""} | groups).items()
        for key, title in _TITLES.items()
        if key + group in result
    ]


def unit(result: Result) -> str:
    return "texts" if "texts" in result else "images"


def counts(name: str, result: Result) -> str:
    unreadable = result.get("unreadable_images", 0) + result.get("unreadable_train_images", 0)
    shots = f" The labels are of the first {result['shots']} of each validation class." if result.get("shots") else ""
    left_out = f" {unreadable} unreadable images were left out." if unreadable else ""
    words = {"unit": unit(result), "count": result[unit(result)], "train_count": result.get(f"train_{unit(result)}")}
    return KINDS[name].counts.format_map({**result, **words}) + shots + left_out


def leans(result: Result) -> dict[str, float | None]:
    """From the first end to the second, then the words that the tower does not know."""
    found = {key.removeprefix("lean/"): lean for key, lean in result.items() if key.startswith("lean/")}
    return dict(sorted(found.items(), key=lambda item: 2 if item[1] is None else -item[1]))


def lean_note(result: Result) -> str:
    return f"+1 is {', '.join(result['towards'])}, and -1 is {', '.join(result['away_from'])}."


def class_precisions(linear: Result) -> dict[str, float]:
    """The classes that have a positive, best first. Of very many, the best and the worst."""
    prefix = "average_precision/"
    found = {key.removeprefix(prefix): ap for key, ap in linear.items() if key.startswith(prefix) and ap is not None}
    ranked = sorted(found.items(), key=lambda item: -item[1])
    return dict(ranked if len(ranked) <= 100 else ranked[:20] + ranked[-20:])


def classes_note(linear: Result) -> str:
    classes, absent, shown = linear["classes"], linear["classes_without_positives"], len(class_precisions(linear))
    left_out = f"{absent} of {classes} classes are not in the validation set, and are left out. " * bool(absent)
    cut = f"These are the best and the worst {shown // 2}; linear.json has all." * (shown < classes - absent)
    return (left_out + cut).strip()
