"""`vtssl linear-eval` and `vtssl evaluate`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vtssl.data.sources import Splits
from vtssl.distributed import join_launch
from vtssl.errors import InputError
from vtssl.evaluation.evaluator import Evaluator, Result
from vtssl.model import load
from vtssl.runs import Run, write_json

_OTHER_DATA = "Name other data with --data.train or --data.root."


def linear_eval(run: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Result:
    """Fits the linear probe, and writes and returns eval/linear.json. `overrides` set data.* and probe.*."""
    folder = Run(Path(run).expanduser())
    evaluator = _evaluator(folder, overrides)
    if not evaluator.has_labels():
        raise InputError(
            f"The probe needs labels for {evaluator.val.source} and for the training set. COCO's are in "
            f"annotations/instances_*.json, and a manifest's in data.label_column. {_OTHER_DATA}"
        )
    return _store(folder, "linear", evaluator.linear(), evaluator)


def evaluate(run: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> dict[str, Result]:
    """Every evaluation that the data allows, each under the name of its file in eval/."""
    folder = Run(Path(run).expanduser())
    evaluator = _evaluator(folder, overrides)
    possible = {
        "retrieval": evaluator.retrieval if evaluator.has_captions() else None,
        "linear": evaluator.linear if evaluator.has_labels() else None,
    }
    if not any(possible.values()):
        raise InputError(f"{evaluator.val.source} has neither captions nor labels. {_OTHER_DATA}")
    return {name: _store(folder, name, measure(), evaluator) for name, measure in possible.items() if measure}


def _evaluator(run: Run, overrides: Mapping[str, Any] | None) -> Evaluator:
    config = run.read_config().for_evaluation(overrides or {})
    accelerator, processes = join_launch()
    model = load(run.path, accelerator.device)
    splits = Splits(config.data, labels=True)
    if splits.val is None:
        raise InputError("There is no validation set. Name one with --data.val.")
    return Evaluator(model, config, splits, splits.val, processes)


def _store(run: Run, name: str, result: Result, evaluator: Evaluator) -> Result:
    result = {"step": run.model_step(), **result}
    evaluator.processes.on_main(lambda: write_json(run.result(name), result))
    return result
