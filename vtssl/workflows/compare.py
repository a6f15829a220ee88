"""`vtssl compare`: the results of several runs on the same data, and how each differs from the first."""

from collections.abc import Mapping, Sequence
from typing import Any

from vtssl.console import log
from vtssl.data.sources.trained_on import NOTHING
from vtssl.errors import InputError, TooFewLeft
from vtssl.evaluation.bootstrap import difference
from vtssl.evaluation.current import CurrentResults, Sources, is_unchecked
from vtssl.evaluation.stored import same_test, with_resamples
from vtssl.network.identity import weights_identity
from vtssl.network.loading import load
from vtssl.registry import EVALUATIONS
from vtssl.reporting.figures import UNCHECKED, figures, overlap_notes
from vtssl.runtime.devices import choose_device
from vtssl.settings.config import device_of, for_probes
from vtssl.storage.runs import SPLITS, Result, Run
from vtssl.workflows.borrowed_run import needs_run, run_for
from vtssl.workflows.evaluate import evaluate_run
from vtssl.workflows.history import trained_on_of


def compare(names: Sequence[str], overrides: Mapping[str, Any], split: str = "val") -> list[dict[str, Any]]:
    """A row for each metric that the first run and another have. Runs that lack results are evaluated first."""
    if (device := device_of(overrides)) != "auto":  # Stored results need none, but it must not go unnoticed.
        choose_device(device)
    own, *others = _evaluated(_runs([Run.at(name, split) for name in names], overrides), overrides)
    rows, lacking, notes = [], set[str](), dict[str, None]()
    for kind, stored in [(name, result) for name in EVALUATIONS for result in _usable(own, name, overrides)]:
        first = with_resamples(own.run, kind, stored)
        results = [_on_same_rows(other, kind, first, overrides) for other in others]
        for figure in figures(kind, first):
            cells = [_cell(name, result, first, figure.key) for name, result in zip(names[1:], results, strict=True)]
            lacking.update(cell["run"] for cell in cells if cell["value"] is None)
            if any(cell["value"] is not None for cell in cells):
                about = {"evaluation": kind, "metric": figure.key, "title": figure.title, "data": first["data"]}
                about |= {"split": split, "left_out": max(result.get("left_out", 0) for result in (first, *results))}
                rows.append(about | {"runs": [_figure(names[0], first, figure.key), *cells]})
                for name, result in zip(names, (first, *results), strict=True):
                    unchecked = [UNCHECKED] if result and is_unchecked(result) else []
                    notes |= dict.fromkeys(f"{name}: {note}" for note in (*overlap_notes(result), *unchecked))
    remedy = f"To score all on the same data, name it with --data.{split} or --data.root."
    if not rows:
        raise InputError(f"No other run has a result on the {SPLITS[split]} data of {names[0]}. {remedy}")
    if lacking:
        log.warning(f"Some of these results are not there for {', '.join(sorted(lacking))}. {remedy}")
    for note in notes:
        log.warning(note)
    return rows


def _runs(given: list[Run], overrides: Mapping[str, Any]) -> list[Run]:
    # A model that has no run is scored as the first run is.
    own = next((run.read_config().for_evaluation(overrides).flat() for run in given if not needs_run(run)), overrides)
    own = {**own, "device": device_of(overrides)}
    return [run_for(model, {key: value for key, value in own.items() if for_probes(key)}) for model in given]


def _evaluated(runs: list[Run], overrides: Mapping[str, Any]) -> list[CurrentResults]:
    """The runs' results, once they are on the same images. A new one leaves out what any of the runs trained on."""
    weights, sources = [weights_identity(load(run.path)) for run in runs], Sources()
    current = [CurrentResults(run, own, sources) for run, own in zip(runs, weights, strict=True)]
    trained_on, waiting = NOTHING, set(range(len(runs)))
    for run in runs:
        trained_on |= trained_on_of(run.path)

    def evaluate(places: list[int]) -> None:
        for place in places:
            waiting.remove(place)
            try:
                evaluate_run(runs[place], overrides, trained_on)
            except InputError as error:
                # Stored results must do where their data cannot be had, unless they are known to be inflated.
                stored, is_leak = current[place].latest.values(), isinstance(error, TooFewLeft)
                if _has_changes(overrides) or not stored or (is_leak and any(map(is_unchecked, stored))):
                    whose = " In a comparison, what any of the models has trained on counts." if is_leak else ""
                    raise InputError(f"{runs[place].path} cannot be scored. {error}{whose}") from None
            current[place] = CurrentResults(runs[place], weights[place], sources)

    def scored_rows(results: CurrentResults) -> set[str]:
        # `vtssl linear-eval` alone does not count.
        usable = (r for kind in EVALUATIONS.keys() - {"linear"} for r in _usable(results, kind, overrides))
        return {result["rows"] for result in usable if "rows" in result and not is_unchecked(result)}

    lacks = [_has_changes(overrides) or own.outdated or not scored_rows(own) for own in current]
    evaluate([place for place in sorted(waiting) if lacks[place]])
    if not all(scored_rows(current[0]) & scored_rows(own) for own in current):
        evaluate(sorted(waiting))
    return current


def _has_changes(overrides: Mapping[str, Any]) -> bool:
    return bool(overrides.keys() - {"device"})


def _usable(results: CurrentResults, kind: str, overrides: Mapping[str, Any]) -> list[Result]:
    """A figure on training images is compared only when that is asked for again."""
    return [
        result
        for result in results.of_kind(kind)
        if not result.get("allow_overlap") or results.run.read_config().for_evaluation(overrides).data.allow_overlap
    ]


def _on_same_rows(results: CurrentResults, kind: str, first: Result, overrides: Mapping[str, Any]) -> Result:
    """The run's result on the examples that `first` was scored on, or an empty one."""
    keys = ("rows", "images", "texts")
    same = [own for own in _usable(results, kind, overrides) if all(own.get(key) == first.get(key) for key in keys)]
    if not same or not figures(kind, first):
        return {}
    best = max(same, key=lambda result: (same_test(result, first), result["data"] == first["data"]))
    for key in (key for key in ("data", "prompt", "label_share", "shots") if best.get(key) != first.get(key)):
        log.warning(
            f"The {kind} results differ in {key}: {first.get(key)} for the first, "
            f"{best.get(key)} for {results.run.path}."
        )
    return with_resamples(results.run, kind, best)


def _figure(name: str, result: Result, key: str) -> dict[str, Any]:
    return {"run": name, "value": result.get(key)} | {own: result[own] for own in ["trained_on"] if result.get(own)}


def _cell(name: str, result: Result, first: Result, key: str) -> dict[str, Any]:
    if key not in result:
        return {"run": name, "value": None}
    gap, low, high = difference(result, first, key)
    same = {"same_weights": True} if "weights" in first and result.get("weights") == first["weights"] else {}
    return _figure(name, result, key) | {"difference": gap, "low": low, "high": high} | same
