"""Results as tables for a terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.table import Table
from rich.text import Text

Result = Mapping[str, Any]

FIGURES = {
    "top1": "Top-1 accuracy",
    "micro_roc_auc": "Micro ROC-AUC",
    "micro_roc_auc_thresholded": "Micro ROC-AUC, thresholded",
    "hamming_loss": "Hamming loss",
    "subset_accuracy": "Subset accuracy",
    "mean_average_precision": "Mean average precision",
}
_WAYS = {"text_to_image": "Text to image", "image_to_text": "Image to text"}
_RECALL_AT = (1, 5, 10)


def class_precisions(linear: Result) -> dict[str, float]:
    """The classes that have a positive, best first."""
    prefix = "average_precision/"
    found = {key.removeprefix(prefix): ap for key, ap in linear.items() if key.startswith(prefix) and ap is not None}
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def print_results(results: Mapping[str, Result]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for name, result in results.items():
        _PRINTERS[name](console, result)


def print_side_by_side(runs: Mapping[str, Mapping[str, Result]]) -> None:
    """A column for each run's probe and retrieval."""
    merged = [{**results["linear"], **results["retrieval"]} for results in runs.values()]
    names = FIGURES | {f"{way}_r{k}": f"{title}, recall at {k}" for way, title in _WAYS.items() for k in (1, 5)}
    rows = {title: [result[key] for result in merged] for key, title in names.items() if key in merged[0]}
    Console().print(_table(f"{merged[0]['images']} validation images", [name.capitalize() for name in runs], rows))


def _print_linear(console: Console, result: Result) -> None:
    console.print("Average precision by class")
    console.print(Columns([Text(f"{ap:.2f} {name}") for name, ap in class_precisions(result).items()], padding=(0, 2)))
    if absent := result["classes_without_positives"]:
        console.print(f"{absent} of {result['classes']} classes are in no validation image, and are left out of it.")
    rows = {title: [result[key], result[f"baseline_{key}"]] for key, title in FIGURES.items() if key in result}
    console.print(_table("Linear probe", ["Probe", "Class frequencies"], rows))
    console.print(
        f"Fitted on {result['train_images']} images with penalty {result['penalty']:.2g}; "
        f"scored on {result['images']} validation images."
    )


def _print_retrieval(console: Console, result: Result) -> None:
    rows = {title: [result[f"{way}_r{k}"] for k in _RECALL_AT] for way, title in _WAYS.items()}
    console.print(_table("Retrieval", [f"Recall at {k}" for k in _RECALL_AT], rows))
    console.print(f"Among {result['images']} validation images and their {result['captions']} captions.\n")


def _table(title: str, columns: list[str], rows: Mapping[str, list[float]]) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right")
    for name, values in rows.items():
        table.add_row(name, *(f"{value:.4f}" for value in values))
    return table


_PRINTERS = {"linear": _print_linear, "retrieval": _print_retrieval}
