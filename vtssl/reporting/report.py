"""A run's report.html."""

import base64
from collections import Counter
from pathlib import Path
from typing import Any

from vtssl.evaluation.base import evaluation
from vtssl.evaluation.current import CurrentResults, Sources, is_unchecked
from vtssl.evaluation.stored import same_test
from vtssl.formats import upgrade
from vtssl.formats.files import read_rows
from vtssl.network.identity import weights_identity
from vtssl.network.loading import load
from vtssl.registry import EVALUATIONS, TERMS
from vtssl.reporting import breakdowns, estimates
from vtssl.reporting.answer import answer, kept_its_start
from vtssl.reporting.figures import (
    UNCHECKED,
    class_precisions,
    classes_note,
    counts,
    figures,
    formatted,
    lean_note,
    leans,
    overlap_notes,
    start_leans,
    unit,
)
from vtssl.reporting.pages import write_page
from vtssl.reporting.plots import COLOURS, information_curve, labels_curve, loss_curve, recall_curve
from vtssl.storage.runs import EXAMPLES, INFORMATION, SPLITS, Run, is_term
from vtssl.training.verdict import verdict

_WHAT_WAS_MEASURED = ("data", "images", "labelled_images", "estimator")
_MOST_MISSED = 20
_OUTDATED = "Some results are not shown, since the weights or the data have changed. `vtssl evaluate` renews them."


def write_report(run: Run, weights: str | None = None, sources: Sources | None = None) -> Path:
    """`weights` is the identity of the run's model, if the caller has it at hand."""
    config, rows, kept = run.read_config(), run.read_metrics(), run.read_kept()
    if weights is None and any(run.results.glob("**/*.json")) and (run.model_step() is not None or run.published()):
        weights = weights_identity(load(run.path))
    current = CurrentResults(run, weights, sources)
    results, examples = dict(current.latest), current.read(EXAMPLES)
    shown = [result for name in EVALUATIONS for result in current.of_kind(name)]
    for name, start in run.untrained.read_results().items():
        if name in results and same_test(start, results[name]):
            results[name] = upgrade.result(results[name], start)
    said = answer(run, results)
    if is_kept := kept_its_start(run, results):  # Earlier releases did not note it in each result.
        results = {name: _without_start(result) for name, result in results.items()}
    return write_page(
        run.report,
        "report.html.jinja",
        name=run.path.resolve().name,
        split=SPLITS[run.split],
        config=config,
        answer=said,
        formatted=formatted,
        groups=next((result["groups"] for result in results.values() if "groups" in result), None),
        last=rows[-1] if rows else None,
        notes=[_OUTDATED] * bool(current.outdated) + [UNCHECKED] * any(map(is_unchecked, shown)),
        overlap=dict.fromkeys(note for result in results.values() for note in overlap_notes(result)),
        model_step=None if run.is_finished else run.model_step(),
        headlines=[
            (words.format(unit=unit(result), signal=config.signal), evaluation(name).baseline, figure)
            for name, result in results.items()
            for figure in figures(name, result)
            if (words := evaluation(name).headlines.get(figure.key))
        ],
        tables=[_table(name, result) for name, result in results.items() if figures(name, result)],
        other_tables=[
            _table(name, _without_start(other) if is_kept else other)
            for name in EVALUATIONS
            for other in current.others[name]
            if figures(name, other)
        ],
        curves=_recall(rows, kept if kept.get("metric") == "mean_recall" else {})
        + [_curve(rows, k) for k in (rows[0] if rows else ()) if k == "loss" or is_term(k)],
        verdict=verdict(kept) if "fitted" in kept or ("start" in kept and kept["step"]) else "",
        information=_information(results.get(INFORMATION), read_rows(run.information)),
        classes_note=classes_note(results["linear"]) if "linear" in results else "",
        precisions=class_precisions(results.get("linear", {})),
        leans=leans(results.get("lean", {})),
        start_leans=start_leans(results.get("lean", {})),
        lean_note=lean_note(results["lean"]) if "lean" in results else "",
        missed=[row for row in results.get("blanks", {}).get("filled", ()) if row["rank"] > 1][:_MOST_MISSED],
        unused=tuple(f"{section}." for section in config.task.unused_sections),
        map=examples.get("map"),
        colours=_class_colours(examples["map"]["points"]) if examples.get("map") else {},
        searches=examples.get("searches"),
        queries_file=run.queries.relative_to(run.out) if "retrieval" in results and run.own_queries() else None,
        attribute_queries=breakdowns.attribute_queries(results.get("attributes", {})),
        by_value=breakdowns.recall_by_value(results.get("attributes", {})),
        confusions=[
            (name, evaluation(name).title, breakdowns.confusion_matrix(result))
            for name, result in results.items()
            if "confusion" in result
        ],
        captions=examples.get("captions"),
        few_labels=_embedded(labels_curve(few)) if "top1_1" in (few := results.get("few_labels", {})) else None,
    )


def _without_start(result: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if not key.startswith(("start_", "change_"))}


def _recall(rows: list[dict[str, Any]], kept: dict[str, Any]) -> list[tuple[str, str, str]]:
    if not any("val_mean_recall" in row for row in rows):
        return []
    meaning = "The mean of recall at 1, 5 and 10, in both directions."
    return [("Mean recall", meaning, _embedded(recall_curve(rows, kept.get("start"))))]


def _curve(rows: list[dict[str, Any]], key: str) -> tuple[str, str, str]:
    about = TERMS[key][1:] if key in TERMS else ("Loss", "The weighted sum of the terms.") if key == "loss" else None
    title, meaning = about or (key, "A further term, before its weight.")
    return title, meaning, _embedded(loss_curve(rows, key))


def _table(name: str, result: dict[str, Any]) -> dict[str, Any]:
    kind, shown = evaluation(name), figures(name, result)
    # A result of an earlier release may have nothing but what is now folded.
    leading = [figure for figure in shown if figure.key not in kind.folded] or shown
    return {
        "name": name,
        "kind": kind,
        "figures": leading,
        "folded": [figure for figure in shown if figure not in leading],
        "counts": counts(name, result),
        "data": Path(result["data"]).name,
    }


def _information(asked: dict[str, Any] | None, tracked: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Groups the estimates by what they were measured on, since mixing them would put a false step in a curve."""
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
