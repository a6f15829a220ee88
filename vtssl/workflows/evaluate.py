"""`vtssl linear-eval`, `vtssl evaluate` and `vtssl information`."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from vtssl.console import log, printing_in_notebooks
from vtssl.data.sources.splits import Splits
from vtssl.distributed import join_launch
from vtssl.errors import InputError, checks_arguments
from vtssl.evaluation.base import CannotScore, applicable, evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.examples import examples
from vtssl.files import FORMAT_VERSION, check_ours, write_json
from vtssl.model import load
from vtssl.reporting.pages import check_page
from vtssl.reporting.report import write_report
from vtssl.runs import EXAMPLES, INFORMATION, Result, Results, Run
from vtssl.tables import EVALUATIONS, Needs
from vtssl.training.own_code import given_datasets
from vtssl.training.resume import Launch

Rows = Sequence[Mapping[str, Any]] | None

_OTHER_DATA = "Name other data with --data.train or --data.root."


@checks_arguments
@printing_in_notebooks()
def linear_eval(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    dataset: Rows = None,
    val_dataset: Rows = None,
) -> Result:
    """Fits the linear probe, and writes and returns eval/linear.json. The arguments are those of `evaluate`."""
    context = _context(Run.at(run), overrides, dataset, val_dataset)
    if not context.has_labels:
        raise InputError(
            f"The probe needs labels for {context.val.source} and for the training set. COCO's are in "
            f"annotations/instances_*.json, and a manifest's in data.label_column. {_OTHER_DATA}"
        )
    return _run_and_store("linear", context)


@checks_arguments
@printing_in_notebooks()
def evaluate(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    report: bool = True,
    dataset: Rows = None,
    val_dataset: Rows = None,
) -> dict[str, Result]:
    """Runs every evaluation that the data allows, and writes report.html. Returns the results by their names.

    `overrides` may set data.* and probe.*. A run that was trained on `dataset` or `val_dataset` needs them again.
    """
    folder, results = Run.at(run), Results()
    context = _context(folder, overrides, dataset, val_dataset, report)
    if not (names := applicable(context)):
        lacks = "neither captions nor labels" if context.aligned else "no labels"
        raise InputError(f"{context.val.source} has {lacks} to evaluate with. {_OTHER_DATA}")
    for name in names:
        try:
            results[name] = _run_and_store(name, context)
        except CannotScore as error:
            context.processes.warn(f"There is no {evaluation(name).title.lower()}. {error}")
    if any(evaluation(name).needs_data for name in names):
        # Earlier results that this data does not allow are of other data, and must not be shown beside these.
        outdated = {name for name in EVALUATIONS if evaluation(name).needs_data} - {*results, INFORMATION}
        context.processes.on_main(lambda: folder.move_results(outdated, "earlier"))
        if report:
            _store(EXAMPLES, examples(context, with_searches="retrieval" in results), context)
    if report:
        _report(context)
    return results


def information(run: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Result:
    context = _context(Run.at(run), overrides, report=True)
    result = _run_and_store(INFORMATION, context)
    _report(context)
    return result


def measure(run: Run, names: Collection[str], overrides: Mapping[str, Any]) -> dict[str, Result]:
    """Runs only the evaluations that are named."""
    context = _context(run, overrides)
    possible = [*applicable(context), INFORMATION]
    if lacking := set(names) - set(possible):
        raise InputError(f"{run.path} has no {min(lacking)} on {context.val.source}, only {', '.join(possible)}.")
    return {name: _run_and_store(name, context) for name in names}


def _context(
    run: Run, overrides: Mapping[str, Any] | None, dataset: Rows = None, val_dataset: Rows = None, report: bool = False
) -> Context:
    trained, launch = run.read_config(), Launch.of(run)
    config = trained.for_evaluation(overrides or {})
    if dataset is not None and "dataset" not in launch.own_code:
        config = trained.for_evaluation({"data.root": None, "data.train": None, **(overrides or {})})
    if val_dataset is not None and config.data.val == trained.data.val:
        config = config.for_evaluation({"data.val": None})
    datasets = given_datasets(config, dataset, val_dataset)
    same_source = (config.data.root, config.data.train) == (trained.data.root, trained.data.train)
    needed = {"dataset"} if config.data.val else {"dataset", "val_dataset"}
    if same_source and (lacking := sorted(needed & launch.own_code.keys() - datasets.keys())):
        again = ", ".join(f"{name}=..." for name in lacking)
        raise InputError(f"{run.path} had its data from Python, so call vtssl.evaluate(run, {again}). {_OTHER_DATA}")
    if report:
        check_page(run.report)
    accelerator, processes = join_launch()
    # A text tower that is asked for by name is probed on labelled texts, whose images need not exist.
    needs = Needs(texts=True, labels=True) if config.probe.tower == "text" else config.task.needs
    splits = Splits(config.data, needs, labels=True, datasets=datasets)
    fingerprint = launch.data_fingerprint if same_source else None
    return Context(run, load(run.path, accelerator.device), config, trained, splits, fingerprint, processes)


def _run_and_store(name: str, context: Context) -> Result:
    return _store(name, evaluation(name).run(context), context)


def _store(name: str, result: Result, context: Context) -> Result:
    result = Results({"format_version": FORMAT_VERSION, "step": context.run.model_step(), **result})
    check_ours(path := context.run.result(name))
    context.processes.on_main(lambda: write_json(path, result))
    return result


def _report(context: Context) -> None:
    context.processes.on_main(lambda: log.info(f"The report is in {write_report(context.run)}"))
