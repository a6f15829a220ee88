"""How a run keeps its results: the latest of each kind, those on other data, their sources and resamples."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from vtssl.formats.files import FORMAT_VERSION, check_ours, read_versioned, write_json, write_versioned
from vtssl.seeds import stable_hash
from vtssl.storage.runs import Result, Results, Run

# Two results that differ in one of these answer different questions, so neither replaces the other.
_TEST = ("data", "rows", "images", "texts", "train_images", "train_texts", "targets", "prompt", "label_share", "shots")


def same_test(result: Result, other: Result) -> bool:
    """A result from before format 3 gives way to any on the same source, whatever that has left out."""
    keys = _TEST if ("weights" in result) == ("weights" in other) else ("data", "prompt", "label_share", "shots")
    return all(result[key] == other[key] for key in keys if key in result and key in other)


def is_start(result: Result) -> bool:
    """Whether the weights that were scored are the run's starting weights."""
    return "weights" in result and result.get("start_weights") == result["weights"]


def without_resamples(result: Result, step: int) -> Result:
    """The result as it is stored and returned."""
    figures = {key: value for key, value in result.items() if not isinstance(value, np.ndarray)}
    return Results({"format_version": FORMAT_VERSION, "step": step, **figures})


def write_result(run: Run, name: str, result: Result, step: int, source: dict[str, Any] | None) -> None:
    """`source` is what `Splits.describe` gave, if the result needed data."""
    keep_as_other(run, name, unless=result)
    if source:
        write_versioned(run.sources / _file_name(name, result), source)
    if resamples := {key: value for key, value in result.items() if isinstance(value, np.ndarray)}:
        listed = {
            key: [round(v, 7) if np.isfinite(v) else None for v in row.tolist()] for key, row in resamples.items()
        }
        write_versioned(run.resamples / _file_name(name, result), listed)
    for queries in run.own_queries() if name == "retrieval" else ():
        queries.unlink()
    write_json(run.result(name), without_resamples(result, step))
    for other, file in _others(run, name):
        if same_test(result, other):
            file.unlink()


def keep_as_other(run: Run, name: str, unless: Result | None = None) -> None:
    """Copies the latest result to eval/other-data/, before one of another test takes its place."""
    check_ours(file := run.result(name))
    if file.exists() and "data" in (latest := read_versioned(file)) and not (unless and same_test(latest, unless)):
        write_json(run.other_data / _label(latest) / file.name, latest)


def other_results(run: Run, name: str) -> list[Result]:
    return [result for result, _ in _others(run, name)]


def with_resamples(run: Run, name: str, result: Result) -> Result:
    file = run.resamples / _file_name(name, result)
    stored = read_versioned(file) if file.exists() else {}
    return result | {key: np.array(row, dtype=float) for key, row in stored.items() if isinstance(row, list)}


def source_of(run: Run, name: str, result: Result) -> dict[str, Any] | None:
    return read_versioned(file) if (file := run.sources / _file_name(name, result)).exists() else None


def _others(run: Run, name: str) -> list[tuple[Result, Path]]:
    return [(read_versioned(file), file) for file in sorted(run.other_data.glob(f"*/{name}.json"))]


def _file_name(name: str, result: Result) -> str:
    return f"{name}-{_label(result)}.json"


def _label(result: Result) -> str:
    name = re.sub(r"[^\w.-]+", "-", Path(result.get("data", "")).name)[:40].lstrip(".")
    return f"{name}-{stable_hash(*(str(result.get(key)) for key in _TEST)) % 16**8:08x}"
