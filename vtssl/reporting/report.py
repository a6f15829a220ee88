"""report.html: one page that needs no other file, no script and no network."""

import base64
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from vtssl.reporting.figures import KINDS, class_precisions, counts, figures
from vtssl.reporting.plots import loss_curve
from vtssl.runs import EXAMPLES, UNTRAINED, Run, atomic, read_versioned

_TERMS = {
    "loss": ("Loss", "The weighted sum of the terms."),
    "contrastive": ("Contrastive term", "Keeps what an image and its caption share."),
    "inverse": ("Inverse-predictive term", "Discards what the caption cannot predict."),
}
_HEADLINES = {
    ("retrieval", "text_to_image_r5"): "of captions find their image among the first five",
    ("linear", "micro_roc_auc"): "micro ROC-AUC of a linear probe on the image features",
    ("linear", "top1"): "of images get their label from a linear probe",
    ("zero_shot", "top1"): "of images get a right label from the class names alone",
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#d9c90f", "#222222")


def write_report(run: Run) -> Path:
    config, results, rows = run.read_config(), run.read_results(), run.read_metrics()
    examples = read_versioned(run.result(EXAMPLES)) if run.result(EXAMPLES).exists() else {}
    untrained = Run(run.path / UNTRAINED).read_results()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vtssl.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.jinja").render(
        name=run.path.resolve().name,
        config=config,
        last=rows[-1] if rows else None,
        headlines=[
            (words, KINDS[name].baseline, figure)
            for (name, key), words in _HEADLINES.items()
            for figure in figures(results.get(name, {}))
            if figure.key == key
        ],
        tables=[_table(name, results[name], untrained.get(name)) for name in KINDS if name in results],
        curves=[
            (*words, base64.b64encode(loss_curve(rows, term)).decode())
            for term, words in _TERMS.items()
            if rows and term in rows[0]
        ],
        linear=results.get("linear"),
        precisions=class_precisions(results.get("linear", {})),
        map=examples.get("map"),
        colours=_class_colours(examples["map"]["points"]) if examples.get("map") else {},
        searches=examples.get("searches"),
    )
    with atomic(run.report) as partial:
        # A caption from JSON can hold half of an emoji.
        partial.write_text(page, encoding="utf-8", errors="replace")
    return run.report


def _table(name: str, result: dict[str, Any], untrained: dict[str, Any] | None) -> dict[str, Any]:
    same_test = untrained and all(untrained.get(key) == result.get(key) for key in ("data", "train_images", "prompt"))
    return {
        "name": name,
        "kind": KINDS[name],
        "figures": figures(result),
        "counts": counts(name, result),
        "data": Path(result["data"]).name,
        "untrained": untrained if same_test else None,
    }


def _class_colours(points: list[dict[str, Any]]) -> dict[str, str]:
    commonest = Counter(point["label"] for point in points if point["label"] is not None).most_common()
    return {label: colour for (label, _), colour in zip(commonest, _COLOURS, strict=False)}
