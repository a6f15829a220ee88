"""`vtssl linear-eval`, `vtssl evaluate` and `vtssl information`."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vtssl.console import log
from vtssl.data.sources.splits import Splits
from vtssl.distributed import join_launch
from vtssl.errors import InputError
from vtssl.evaluation import examples
from vtssl.evaluation.evaluator import Evaluator
from vtssl.evaluation.probe import CannotFit
from vtssl.features.cached_tower import CachedTower
from vtssl.files import FORMAT_VERSION, read_versioned, write_json, write_versioned
from vtssl.model import load
from vtssl.reporting.report import write_report
from vtssl.runs import EXAMPLES, Result, Run
from vtssl.tables import EVALUATIONS, INFORMATION
from vtssl.workflows.samplers import training_sampler

_OTHER_DATA = "Name other data with --data.train or --data.root."


def linear_eval(run: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Result:
    """Fits the linear probe, and writes and returns eval/linear.json. `overrides` set data.* and probe.*."""
    folder = Run(Path(run).expanduser())
    evaluator = _evaluator(folder, overrides)
    if "linear" not in evaluator.possible():
        raise InputError(
            f"The probe needs labels for {evaluator.val.source} and for the training set. COCO's are in "
            f"annotations/instances_*.json, and a manifest's in data.label_column. {_OTHER_DATA}"
        )
    return _store(folder, "linear", evaluator.linear(), evaluator)


def evaluate(
    run: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, report: bool = True
) -> dict[str, Result]:
    """Every evaluation that the data allows, each under the name of its file in eval/, and report.html."""
    folder = Run(Path(run).expanduser())
    evaluator = _evaluator(folder, overrides)
    if not (possible := evaluator.possible()):
        lacks = "neither captions nor labels" if evaluator.config.has_captions and evaluator.cached else "no labels"
        raise InputError(f"{evaluator.val.source} has {lacks} to evaluate with. {_OTHER_DATA}")
    results = {}
    for name, compute in possible.items():
        try:
            results[name] = _store(folder, name, compute(), evaluator)
        except CannotFit as error:
            evaluator.processes.warn(
                f"There is no {'linear probe' if name == 'linear' else 'score of the fine-tuned model'}. {error}"
            )
    # They are of other data, and the report would show them beside these.
    outdated = set(EVALUATIONS) - {*results, "blanks", "lean"} if evaluator.has_data else set()
    evaluator.processes.on_main(lambda: folder.move_results(outdated, "earlier"))
    if report:
        evaluator.processes.on_main(lambda: _report(folder, evaluator, with_searches="retrieval" in results))
    return results


def information(run: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Result:
    folder = Run(Path(run).expanduser())
    evaluator = _evaluator(folder, overrides)
    result = _store(folder, INFORMATION, evaluator.information(), evaluator)
    evaluator.processes.on_main(lambda: log.info(f"The report is in {write_report(folder)}"))
    return result


def measure(run: Run, names: Collection[str], overrides: Mapping[str, Any]) -> dict[str, Result]:
    """Only the evaluations that are named."""
    evaluator = _evaluator(run, overrides)
    possible = evaluator.possible() | {INFORMATION: evaluator.information}
    if lacking := set(names) - possible.keys():
        raise InputError(f"{run.path} has no {min(lacking)} on {evaluator.val.source}, only {', '.join(possible)}.")
    return {name: _store(run, name, possible[name](), evaluator) for name in names}


def _evaluator(run: Run, overrides: Mapping[str, Any] | None) -> Evaluator:
    trained = run.read_config()
    config = trained.for_evaluation(overrides or {})
    accelerator, processes = join_launch()
    model = load(run.path, accelerator.device)
    modality = config.probe.tower or config.data.pairing.sides[0]
    model.tower(modality)  # Says if it has none.
    # Asked for by name, it is probed as fine-tuning would read the data: with no images, and a file as one text.
    splits = Splits(
        replace(config.data, pairs="text_label") if config.probe.tower == "text" else config.data, labels=True
    )
    cached = (
        CachedTower(model, "image", run.cache(config), config.data.cache_gigabytes) if modality == "image" else None
    )
    evaluator = Evaluator(model, cached, config, trained.probe.label_share, splits, processes)
    same_source = (config.data.root, config.data.train) == (trained.data.root, trained.data.train)
    if evaluator.has_data and same_source and splits.is_held_out:
        fingerprint = training_sampler(trained, splits.train, lambda _: None).fingerprint()
        if fingerprint != read_versioned(run.description)["data_fingerprint"]:
            processes.warn(
                "The data or data.val_share has changed since training, so what is held out now "
                "may have been trained on. Name other data with --data.val."
            )
    return evaluator


def _store(run: Run, name: str, result: Result, evaluator: Evaluator) -> Result:
    result = {"format_version": FORMAT_VERSION, "step": run.model_step(), **result}
    evaluator.processes.on_main(lambda: write_json(run.result(name), result))
    return result


def _report(run: Run, evaluator: Evaluator, with_searches: bool) -> None:
    if evaluator.has_data:
        seed = evaluator.config.seed
        searches = examples.searches(evaluator.val_features.records, evaluator.gallery, seed) if with_searches else None
        image_map = examples.embedding_map(evaluator.val_features, seed) if evaluator.cached else None
        write_versioned(run.result(EXAMPLES), {"map": image_map, "searches": searches})
    log.info(f"The report is in {write_report(run)}")
