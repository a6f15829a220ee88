"""`vtssl compare`: the results of several runs on the same data, and how each differs from the first."""

from collections.abc import Mapping, Sequence
from typing import Any

from vtssl.console import log
from vtssl.devices import choose_device
from vtssl.errors import InputError
from vtssl.evaluation.bootstrap import difference
from vtssl.evaluation.stored import other_results, same_test, with_resamples
from vtssl.reporting.figures import figures
from vtssl.runs import SPLITS, Result, Run
from vtssl.settings.config import device_of, for_probes
from vtssl.tables import EVALUATIONS
from vtssl.workflows.borrowed_run import needs_run, run_for
from vtssl.workflows.evaluate import evaluate


def compare(names: Sequence[str], overrides: Mapping[str, Any], split: str = "val") -> list[dict[str, Any]]:
    """A row for each metric that the first run and another have. Runs that lack results are evaluated first."""
    if (device := device_of(overrides)) != "auto":  # Stored results need none, but it must not go unnoticed.
        choose_device(device)
    runs = _evaluated([Run.at(name, split) for name in names], overrides)
    rows, lacking = [], set[str]()
    for kind, stored in [(name, result) for name in EVALUATIONS for result in _all_results(runs[0], name)]:
        first = with_resamples(runs[0], kind, stored)
        others = {name: _on_same_rows(run, kind, first) for name, run in zip(names[1:], runs[1:], strict=True)}
        for figure in figures(kind, first):
            cells = [_cell(name, result, first, figure.key) for name, result in others.items()]
            lacking.update(cell["run"] for cell in cells if cell["value"] is None)
            if any(cell["value"] is not None for cell in cells):
                about = {"evaluation": kind, "metric": figure.key, "title": figure.title, "data": first["data"]}
                rows.append(about | {"split": split, "runs": [{"run": names[0], "value": figure.value}, *cells]})
    remedy = f"To score all on the same data, name it with --data.{split} or --data.root."
    if not rows:
        raise InputError(f"No other run has a result on the {SPLITS[split]} data of {names[0]}. {remedy}")
    if lacking:
        log.warning(f"Some of these results are not there for {', '.join(sorted(lacking))}. {remedy}")
    return rows


def _evaluated(given: list[Run], overrides: Mapping[str, Any]) -> list[Run]:
    # A model that has no run is scored as the first run is.
    own = next((run.read_config().for_evaluation(overrides).flat() for run in given if not needs_run(run)), overrides)
    own = {**own, "device": device_of(overrides)}
    runs = []
    for model in given:
        runs.append(run := run_for(model, {key: value for key, value in own.items() if for_probes(key)}))
        # `vtssl linear-eval` alone does not count, and neither do results from version 1, which have no resamples.
        is_evaluated = any("rows" in result for kind, result in run.read_results().items() if kind != "linear")
        if overrides.keys() - {"device"} or run is not model or not is_evaluated:
            evaluate(run.path, overrides, split=run.split)
    return runs


def _all_results(run: Run, kind: str) -> list[Result]:
    return [*filter(None, [run.read_results().get(kind)]), *other_results(run, kind)]


def _on_same_rows(run: Run, kind: str, first: Result) -> Result:
    """The run's result on the examples that `first` was scored on, or an empty one."""
    keys = ("rows", "images", "texts")
    same = [result for result in _all_results(run, kind) if all(result.get(key) == first.get(key) for key in keys)]
    if not same or not figures(kind, first):
        return {}
    best = max(same, key=lambda result: (same_test(result, first), result["data"] == first["data"]))
    for key in (key for key in ("data", "prompt", "label_share", "shots") if best.get(key) != first.get(key)):
        log.warning(
            f"The {kind} results differ in {key}: {first.get(key)} for the first, {best.get(key)} for {run.path}."
        )
    return with_resamples(run, kind, best)


def _cell(name: str, result: Result, first: Result, key: str) -> dict[str, Any]:
    if key not in result:
        return {"run": name, "value": None}
    gap, low, high = difference(result, first, key)
    return {"run": name, "value": result[key], "difference": gap, "low": low, "high": high}
