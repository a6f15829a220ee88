"""`vtssl linear-eval`, `vtssl evaluate` and `vtssl information`."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from vtssl.console import log, printing_in_notebooks
from vtssl.data.sources.splits import Splits
from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.errors import CannotScore, InputError, checks_arguments
from vtssl.evaluation.base import applicable, evaluation
from vtssl.evaluation.bootstrap import difference, suffixed
from vtssl.evaluation.context import Context
from vtssl.evaluation.current import Sources
from vtssl.evaluation.examples import examples
from vtssl.evaluation.queries import write_queries
from vtssl.evaluation.stored import keep_as_other, without_resamples, write_result
from vtssl.formats.files import check_ours, locked, not_ours
from vtssl.network.loading import load
from vtssl.registry import EVALUATIONS, Needs
from vtssl.reporting.pages import check_page
from vtssl.reporting.report import write_report
from vtssl.runtime.launch import join_launch
from vtssl.settings.config import SCHEMA, device_of
from vtssl.storage.runs import EXAMPLES, INFORMATION, QUERIES_MARK, Result, Results, Run
from vtssl.training.own_code import given_datasets
from vtssl.workflows.borrowed_run import run_for
from vtssl.workflows.history import trained_on_of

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
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Fits the linear probe, and writes and returns eval/linear.json. The arguments are those of `evaluate`."""
    folder = run_for(Run.at(run, out=out), overrides or {})
    with _context(folder, overrides, dataset, val_dataset) as context:
        context.replaces_probe = True
        if context.source.has_train and not context.config.probe.shots:
            context.source.check_training_set()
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
    split: str = "val",
    report: bool = True,
    dataset: Rows = None,
    val_dataset: Rows = None,
    out: str | os.PathLike[str] | None = None,
) -> dict[str, Result]:
    """Runs every evaluation that the data allows, and writes report.html. Returns the results by their names.

    Each metric has `start_<metric>` beside it, for the run's starting weights.
    eval/queries.csv has a row for each caption.

    Args:
        run: A run's folder, or anything else that `init` takes, whose results then go to `runs/<its name>`.
        overrides: Other `data.*` and `probe.*` settings, or the `device`.
        split: With "test" it scores `data.test`, or else the source's own test split, and writes to `eval/test/`.
        report: Whether to write the report.
        dataset: The rows that the run was given in Python, which it needs again, or other training rows.
        val_dataset: The same for validation.
        out: A folder for all that is written, which leaves the run's own as it is.

    Raises:
        Error: The data allows no evaluation, or the model has trained on nearly all of it.

    Example:
        ```python
        results = vtssl.evaluate("runs/mine", {"data.test": "test.csv"}, split="test")
        print(results["retrieval"]["mean_recall"])
        ```
    """
    folder = run_for(Run.at(run, split, out), overrides or {})
    if folder.results.exists() and not folder.results.is_dir():
        raise not_ours(folder.results)
    with _context(folder, overrides, dataset, val_dataset, report) as context:
        if split == "val" and SCHEMA.check(overrides or {}).get("data.test"):
            context.processes.warn("data.test is scored only with --split test. Without it, the validation set is.")
        return _evaluate(context, report)


def evaluate_run(run: Run, overrides: Mapping[str, Any], others: TrainedOn) -> None:
    """The same, but it also leaves out what `others` have trained on."""
    with _context(run, overrides, report=True, others=others) as context:
        _evaluate(context, report=True)


def _evaluate(context: Context, report: bool) -> dict[str, Result]:
    folder, results = context.run, Results()
    if not (names := [name for name in applicable(context) if not evaluation(name).on_request]):
        lacks = "neither captions nor labels" if context.aligned else "no labels"
        remedy = _OTHER_DATA if folder.split == "val" else "Name other data with --data.test."
        raise InputError(f"{context.val.source} has {lacks} to evaluate with. {remedy}")
    if "retrieval" in names:
        check_ours(folder.queries, QUERIES_MARK)
    for name in names:
        try:
            results[name] = _run_and_store(name, context)
        except CannotScore as error:
            context.processes.warn(f"There is no {evaluation(name).title.lower()}. {error}")
    if "retrieval" in results:
        _queries(context)
    if any(evaluation(name).needs_data for name in names):
        # Earlier results that this data does not allow are of other data, and must not be shown beside these.
        kinds = {name: evaluation(name) for name in EVALUATIONS if name not in results}
        outdated = {name for name, kind in kinds.items() if kind.needs_data and not kind.on_request}
        context.processes.on_main(lambda: _set_aside(folder, outdated))
        if report:
            _store(EXAMPLES, examples(context, "retrieval" in results), context)
    if report:
        _report(context)
    return results


def information(run: str | os.PathLike[str], overrides: Mapping[str, Any], out: str | None = None) -> Result:
    with _context(Run.at(run, out=out), overrides, report=True) as context:
        result = _store(INFORMATION, evaluation(INFORMATION).run(context), context)
        _report(context)
    return result


def measure(run: Run, names: Collection[str], overrides: Mapping[str, Any]) -> dict[str, Result]:
    """Runs only the evaluations that are named."""
    with _context(run, overrides) as context:
        possible = applicable(context)
        if lacking := set(names) - set(possible):
            raise InputError(f"{run.path} has no {min(lacking)} on {context.val.source}, only {', '.join(possible)}.")
        kinds = {name: evaluation(name) for name in names}
        return {name: _store(name, kind.run(context), context, kind.needs_data) for name, kind in kinds.items()}


@contextmanager
def _context(
    run: Run,
    overrides: Mapping[str, Any] | None,
    dataset: Rows = None,
    val_dataset: Rows = None,
    report: bool = False,
    others: TrainedOn = NOTHING,
) -> Iterator[Context]:
    """Holds the folder of the results, so that one which is busy or cannot be written is known before any work."""
    trained, launch = run.read_config(), run.read_launch()
    config = trained.for_evaluation(overrides or {})
    if dataset is not None and "dataset" not in launch.own_code:
        config = trained.for_evaluation({"data.root": None, "data.train": None, **(overrides or {})})
    if val_dataset is not None and config.data.val == trained.data.val:
        config = config.for_evaluation({"data.val": None})
    datasets = given_datasets(config, dataset, val_dataset)
    same_source = (config.data.root, config.data.train) == (trained.data.root, trained.data.train)
    needed = {"dataset"} if config.data.val else {"dataset", "val_dataset"}
    if same_source and val_dataset is None and (lacking := sorted(needed & launch.own_code.keys() - datasets.keys())):
        again = ", ".join(f"{name}=..." for name in lacking)
        raise InputError(f"{run.path} had its data from Python, so call vtssl.evaluate(run, {again}). {_OTHER_DATA}")
    if report:
        check_page(run.report)
    device, processes, _ = join_launch(device_of(overrides or {}))
    # A text tower that is asked for by name is probed on labelled texts, whose images need not exist.
    needs = Needs(texts=True, labels=True) if config.probe.tower == "text" else config.task.needs
    if run.out.resolve() != run.path.resolve() and Run(run.out).description.exists():
        raise InputError(f"{run.out} holds another run. Choose another --out.")
    with ExitStack() as held:
        busy = f"Another evaluation is writing to {run.out}. Wait for it to end, or choose another --out."
        processes.on_main(lambda: held.enter_context(locked(run.out, busy, ".evaluation.lock")))
        model = load(run.path, device)
        splits = Splits(config.data, needs, True, datasets, trained_on_of(run.path, model, datasets) | others)
        as_trained = replace(config, device=trained.device, train=trained.train) == trained
        yield Context(run, model, config, trained, splits, processes, as_trained)
        if run.model_step() not in (None, model.step):
            processes.warn(
                f"Training has replaced the model of {run.path} meanwhile. These results are of step {model.step}, "
                "and no report or comparison will show them. Evaluate it again."
            )


def _run_and_store(name: str, context: Context) -> Result:
    """Scores the trained weights and the starting ones."""
    kind = evaluation(name)
    result = kind.run(context)
    if kind.scores_start and context.untrained:
        start = kind.run(context.other_start) if context.other_start else dict(result)
        _store(name, start, context.untrained, kind.needs_data)
        for key in [key for key in result if key.partition("/")[0] in kind.metrics and start.get(key) is not None]:
            _, low, high = difference(result, start, key)
            change = {suffixed(f"change_{key}", "low"): low, suffixed(f"change_{key}", "high"): high}
            result |= {f"start_{key}": start[key]} | ({} if low is None else change)
        result["start_weights"] = context.untrained.weights
    return _store(name, result, context, kind.needs_data)


def _store(name: str, result: Result, context: Context, has_data: bool = True) -> Result:
    result, step = result | context.origin(has_data), context.model.step
    source = context.source.describe() if has_data else None
    context.processes.on_main(lambda: write_result(context.run, name, result, step, source))
    return without_resamples(result, step)


def _set_aside(run: Run, names: Collection[str]) -> None:
    for name in names:
        keep_as_other(run, name)
    run.move_results(names, "earlier")


def _queries(context: Context) -> None:
    records, gallery = context.val_features.records, context.gallery
    start = (context.other_start or context).gallery if context.untrained else None
    context.processes.on_main(lambda: write_queries(context.run, records, gallery, start))
    if context.processes.is_main:
        log.info(f"The rank of every query is in {context.run.queries}")


def _report(context: Context) -> None:
    weights = context.weights if context.run.model_step() in (None, context.model.step) else None
    sources = Sources(context.source)
    context.processes.on_main(lambda: log.info(f"The report is in {write_report(context.run, weights, sources)}"))
