"""The figures of each result, with the words that the terminal and the report both use for them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Result = Mapping[str, Any]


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
    "neighbours": Kind(
        "Nearest neighbour", "Commonest class", "{images:,} validation images, among {train_images:,} labelled images."
    ),
    "linear": Kind(
        "Linear probe",
        "Class frequencies",
        "Fitted on {train_images:,} images with penalty {penalty:.2g}; scored on {images:,} validation images.",
    ),
}
_TITLES = {
    **{f"text_to_image_r{k}": f"Text to image, recall at {k}" for k in (1, 5, 10)},
    **{f"image_to_text_r{k}": f"Image to text, recall at {k}" for k in (1, 5, 10)},
    "top1": "Top-1 accuracy",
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
    return [
        Figure(key, title, result[key], result.get(f"{key}_low"), result.get(f"{key}_high"), result[f"baseline_{key}"])
        for key, title in _TITLES.items()
        if key in result
    ]


def counts(name: str, result: Result) -> str:
    unreadable = result["unreadable_images"] + result.get("unreadable_train_images", 0)
    shots = f" The labels are of the first {result['shots']} of each validation class." if result.get("shots") else ""
    left_out = f" {unreadable} unreadable images were left out." if unreadable else ""
    return KINDS[name].counts.format_map(result) + shots + left_out


def class_precisions(linear: Result) -> dict[str, float]:
    """The classes that have a positive, best first. Of very many, the best and the worst."""
    prefix = "average_precision/"
    found = {key.removeprefix(prefix): ap for key, ap in linear.items() if key.startswith(prefix) and ap is not None}
    ranked = sorted(found.items(), key=lambda item: -item[1])
    return dict(ranked if len(ranked) <= 100 else ranked[:20] + ranked[-20:])


def classes_note(linear: Result) -> str:
    classes, absent, shown = linear["classes"], linear["classes_without_positives"], len(class_precisions(linear))
    left_out = f"{absent} of {classes} classes are in no validation image, and are left out. " * bool(absent)
    cut = f"These are the best and the worst {shown // 2}; linear.json has all." * (shown < classes - absent)
    return (left_out + cut).strip()
