"""A run's report.html."""

import base64
from collections import Counter
from pathlib import Path
from typing import Any

from vtssl.files import read_rows, read_versioned
from vtssl.reporting import estimates
from vtssl.reporting.figures import KINDS, class_precisions, classes_note, counts, figures, lean_note, leans, unit
from vtssl.reporting.pages import write_page
from vtssl.reporting.plots import COLOURS, information_curve, loss_curve
from vtssl.runs import EXAMPLES, UNTRAINED, Run
from vtssl.settings.config import Config
from vtssl.tables import INFORMATION

_TERMS = {
    "loss": ("Loss", "The weighted sum of the terms."),
    "contrastive": ("Contrastive term", "Keeps what an image and its {signal} share."),
    "forward": ("Forward-predictive term", "Keeps what predicts its {signal}."),
    "sentences": ("Pairs of sentences", "Keeps what tells whether the second follows the first."),
    "inverse": ("Inverse-predictive term", "Discards what its {signal} cannot predict."),
}
_WHAT_WAS_MEASURED = ("data", "images", "labelled_images", "estimator")
_SAME_TEST = ("data", "train_images", "train_texts", "targets", "prompt")
_MOST_MISSED = 20
_HEADLINES = {
    ("retrieval", "text_to_image_r5"): "of captions find their image among the first five",
    ("pretext", "perplexity"): "perplexity on held-out text",
    ("pretext", "top1"): "of its predictions of the {signal} are right",
    ("blanks", "top1"): "of the blanks are filled right",
    ("finetuned", "micro_roc_auc"): "micro ROC-AUC of the fine-tuned model",
    ("finetuned", "top1"): "of {unit} get their label from the fine-tuned model",
    ("linear", "micro_roc_auc"): "micro ROC-AUC of a linear probe on the features of {unit}",
    ("linear", "top1"): "of {unit} get their label from a linear probe",
    ("neighbours", "top1"): "of {unit} get a right label from their nearest neighbour",
    ("zero_shot", "top1"): "of images get a right label from the class names alone",
}


def write_report(run: Run) -> Path:
    config, results, rows = run.read_config(), run.read_results(), run.read_metrics()
    examples = read_versioned(run.result(EXAMPLES)) if run.result(EXAMPLES).exists() else {}
    untrained = Run(run.path / UNTRAINED).read_results()
    return write_page(
        run.report,
        "report.html.jinja",
        name=run.path.resolve().name,
        config=config,
        last=rows[-1] if rows else None,
        headlines=[
            (words.format(unit=unit(results[name]), signal=config.signal), KINDS[name].baseline, figure)
            for (name, key), words in _HEADLINES.items()
            for figure in figures(results.get(name, {}))
            if figure.key == key and not (name == "neighbours" and config.has_captions)
        ],
        tables=[_table(name, results[name], untrained.get(name)) for name in KINDS if name in results],
        curves=[
            (title, meaning.format(signal=config.signal), _embedded(loss_curve(rows, term)))
            for term, (title, meaning) in _TERMS.items()
            if rows and term in rows[0]
        ],
        information=_information(results.get(INFORMATION), read_rows(run.information)),
        classes_note=classes_note(results["linear"]) if "linear" in results else "",
        precisions=class_precisions(results.get("linear", {})),
        leans=leans(results.get("lean", {})),
        lean_note=lean_note(results["lean"]) if "lean" in results else "",
        missed=[row for row in results.get("blanks", {}).get("filled", ()) if row["rank"] > 1][:_MOST_MISSED],
        unused=tuple(_unused_sections(config)),
        map=examples.get("map"),
        colours=_class_colours(examples["map"]["points"]) if examples.get("map") else {},
        searches=examples.get("searches"),
    )


def _unused_sections(config: Config) -> list[str]:
    used = {*config.towers, *(["augment"] if "image" in config.towers else [])}
    used |= {"views"} if "image" in config.towers and not config.has_captions else set()
    return [f"{section}." for section in ("image", "text", "augment", "views") if section not in used]


def _table(name: str, result: dict[str, Any], untrained: dict[str, Any] | None) -> dict[str, Any]:
    same_test = untrained and all(untrained.get(key) == result.get(key) for key in _SAME_TEST)
    return {
        "name": name,
        "kind": KINDS[name],
        "figures": figures(result),
        "counts": counts(name, result),
        "data": Path(result["data"]).name,
        "untrained": untrained if same_test else None,
    }


def _information(asked: dict[str, Any] | None, tracked: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Training's curves, and the command's own measurement. One of other pairs would put a false step in a curve."""
    series: dict[tuple[Any, ...], dict[int, dict[str, Any]]] = {}
    for row in [*tracked, *filter(None, [asked])]:
        series.setdefault(tuple(map(row.get, _WHAT_WAS_MEASURED)), {}).setdefault(row["step"], row)
    return [_measurements([rows[step] for step in sorted(rows)]) for rows in series.values()]


def _measurements(rows: list[dict[str, Any]]) -> dict[str, Any]:
    last, points = rows[-1], [row for row in rows if "epoch" in row]
    return {
        "counts": estimates.counts(last),
        "data": Path(last["data"]).name,
        "step": last["step"],
        "readings": [
            (reading, _embedded(information_curve(points, reading.key, reading.unit)) if len(points) > 1 else None)
            for reading in estimates.format_estimates(last)
        ],
    }


def _embedded(svg: bytes) -> str:
    return base64.b64encode(svg).decode()


def _class_colours(points: list[dict[str, Any]]) -> dict[str, str]:
    commonest = Counter(point["label"] for point in points if point["label"] is not None).most_common()
    return {label: colour for (label, _), colour in zip(commonest, COLOURS, strict=False)}
