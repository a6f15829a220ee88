"""`vtssl pretrain`: from settings to a finished run."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path
from statistics import median
from typing import Any

from vtssl.console import log, printing_in_notebooks
from vtssl.data.images.decoding import BadImage, decode
from vtssl.data.records import Warn
from vtssl.data.sampling.samplers import Sampler
from vtssl.data.sources.splits import Splits
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.errors import InputError, TooFewLeft, checks_arguments
from vtssl.evaluation.information import InformationEstimator
from vtssl.formats.files import locked
from vtssl.network.files import restore_model
from vtssl.network.languages import reader_of
from vtssl.network.loading import load
from vtssl.network.model import Model
from vtssl.network.starting import implied_settings, starting_model
from vtssl.network.teacher import check_teacher, has_taught
from vtssl.network.towers.layouts import model_config
from vtssl.runtime.allocator import give_back_freed_memory
from vtssl.runtime.distributed import Processes
from vtssl.runtime.folders import from_main
from vtssl.runtime.kernels.precision import choose_precision
from vtssl.runtime.launch import Place, join_launch
from vtssl.settings.config import Config
from vtssl.settings.layers import Layers
from vtssl.settings.plan import DataFacts, Plan, make_plan
from vtssl.settings.sections import Source
from vtssl.storage.runs import Launch, Run
from vtssl.tasks.augmentation.transform import Transform
from vtssl.tasks.base import Task, task_of
from vtssl.tasks.terms.user import Term
from vtssl.training import guards, resume, trackers
from vtssl.training.budget import Budget
from vtssl.training.job import Job
from vtssl.training.own_code import Callback, OwnCode, given_datasets
from vtssl.training.prices import measured_costs
from vtssl.training.stages import first_stage, first_step, has_paid, run_stages
from vtssl.workflows.history import earlier_sampler, trained_on_so_far

_IMAGES_MEASURED = 32


@checks_arguments
@printing_in_notebooks()
def pretrain(
    config: Config,
    *,
    dataset: Sequence[Mapping[str, Any]] | None = None,
    val_dataset: Sequence[Mapping[str, Any]] | None = None,
    transform: Transform | None = None,
    terms: Mapping[str, Term] | None = None,
    callbacks: Sequence[Callback] | None = None,
) -> Path:
    """Trains, resumes or extends the run that `config` describes, and returns its folder.

    Args:
        config: The settings. The run goes to the folder `out`, and resumes if it is there.
        dataset: The training rows, in place of `data.train`: a sequence of mappings, such as a Hugging Face Dataset.
            A row has an `image` (a path, bytes, a PIL image or a uint8 array), a `caption` or `captions`, and perhaps
            a `label`.
        val_dataset: The same, in place of `data.val`.
        transform: Maps a PIL image to a PIL image, before vtssl's own augmentation.
        terms: Are added to the loss, and logged under their names.
        callbacks: Each gets each row of metrics.jsonl.

    Raises:
        Error: The settings or the data are wrong, the folder holds another run, or a signal stopped training. To
            resume, pass the same data sets, transform and terms again.

    Example:
        ```python
        run = vtssl.pretrain(vtssl.Config.load("adapt", {"data.train": "captions.csv", "out": "runs/mine"}))
        ```
    """
    if not isinstance(config, Config):
        raise InputError('vtssl.pretrain takes a Config, such as vtssl.Config.load("coco", {"train.epochs": 3}).')
    own = OwnCode(given_datasets(config, dataset, val_dataset), transform, terms or {}, callbacks or ())
    return launch_run(config, own, time.monotonic())


@guards.explaining_lost_processes()
def launch_run(config: Config, own: OwnCode, started: float, show_plan: Callable[[str], None] | None = None) -> Path:
    """train.minutes counts from `started`. With `show_plan` it is a dry run, which trains and writes nothing."""
    config = _with_teachers_data(config, own)
    own.check(config)
    trackers.check_installed(config)
    device, processes, shards = place = join_launch(config.device, training=True)
    config = config.changed({"train.sharded": True}) if shards else config
    if config.train.sharded and device.type == "cpu" and processes.count > 1:
        give_back_freed_memory()
    run, budget = Run(Path(str(config.resolved().out))), Budget(config.train.minutes, started, processes)
    budget.check_start()
    earlier = processes.on_main(lambda: resume.check_folder(run, config, own.describe()))
    stored = earlier and earlier.launch.preset
    layers = Layers.of(config.changed({"data.root": None}) if "dataset" in own.datasets else config, stored)
    # These settings are enough to read the data and the starting model. The plan adds what those imply.
    asked, is_new = layers.config().resolved(), layers.preset is not stored
    trained_on: TrainedOn = processes.on_main(lambda: trained_on_so_far(run, asked, own.datasets))
    splits = Splits(asked.data, asked.task.needs, datasets=own.datasets, trained_on=trained_on)
    sampler = _training_sampler(task_of(asked), splits, earlier, processes.warn)
    val = _validation_sampler(task_of(asked), splits, processes, has_started=earlier is not None)
    guards.check_same_data({"training": sampler, "validation": val}, processes)
    if is_new and asked.train.fit_to_data and asked.has_captions and sampler.records:
        layers = replace(layers, data=reader_of(sampler.records.captions, asked, layers.user, processes.warn))
        asked = layers.config().resolved()
    teacher = check_teacher(load(asked.teacher), asked.teacher) if asked.teacher else None
    initial = load(asked.init) if asked.init and (is_new or layers.preset["init"] != asked.init) else teacher
    layers = replace(layers, model=implied_settings(initial, asked) if initial and (is_new or not teacher) else {})
    facts = _facts(sampler, val, splits, asked, is_new)._replace(has_own_code=bool(own.transform or own.terms))
    is_plain = earlier is not None and not earlier.launch.stages
    usual = make_plan(layers, facts, is_new, earlier and earlier.steps_for(asked), is_plain)
    stored_plan = processes.on_main(lambda: resume.stored_plan(run, usual, sampler.fingerprint()))

    plan, sampler.batch_size = stored_plan or usual, usual.config.train.batch_size
    if val:
        val.batch_size = min(sampler.batch_size, val.epoch_size)
    estimator = _estimator(plan.config, own, trained_on, processes)
    launch = _launch(plan, place, sampler, own, earlier)
    guards.check_device(plan.config, device, processes)
    with ExitStack() as held:
        if not show_plan:
            busy = f"Another run is training in {run.path}. Stop it, or choose another --out."
            processes.on_main(lambda: held.enter_context(locked(run.path, busy)))
        finished, checkpoint = processes.on_main(lambda: resume.find_start(run, plan.config, launch, not show_plan))
        if finished:
            log.info(f"The run in {run.path} is finished. A greater {_length(run, plan.config)} would extend it.")
            return run.path
        if checkpoint:
            log.info(f"Resuming from {checkpoint}")
            checkpoint = held.enter_context(from_main(checkpoint, processes))
        model = _model(plan.config, checkpoint, sampler, initial).to(device)
        del initial
        launch = launch if checkpoint else replace(launch, revisions=resume.loaded_revisions(plan.config))
        job = Job(run, launch, place, own, model, sampler, val, estimator, checkpoint, trained_on, usual, plan, budget)
        is_unplanned = not (stored_plan or is_plain) or resume.has_more_time(earlier, plan.config)
        job.teacher = teacher and teacher.to(device)
        budget.is_planning = bool(budget.minutes and is_unplanned)
        if _settle_plan(job, show_plan) and not show_plan:
            guards.check_length(job.plan, processes)
            task_of(plan.config).warn_of_data(model, sampler, processes.warn)
            run_stages(job)
    return run.path


def _with_teachers_data(config: Config, own: OwnCode) -> Config:
    """A student that is given no data takes that of its teacher's run."""
    if config.objective.distillation and not config.teacher:
        raise InputError("objective.distillation needs a model to learn from. Name it with --teacher.")
    has_data = config.data.train or config.data.root or "dataset" in own.datasets
    if has_data or not (config.teacher and (run := Run.at(config.teacher)).description.exists()):
        return config
    theirs, mine, usual = run.read_config().flat(), config.flat(), Config().flat()
    typed = () if "data.train" in config.typed else config.typed  # A whole config.yaml has every key.
    keys = {f"data.{setting.name}" for setting in fields(Source)}.difference(typed)
    return config.changed({key: theirs[key] for key in keys if mine[key] == usual[key] != theirs[key]})


def _settle_plan(job: Job, show_plan: Callable[[str], None] | None) -> bool:
    """Measures the machine if that is of use, and says what the run will take. Returns whether there is work to do."""
    budget, config, processes = job.budget, job.plan.config, job.place.processes
    is_long = config.train.fit_to_data and job.plan.steps and config.train.steps is None and not job.checkpoint
    if not (show_plan or budget.minutes or is_long):
        return True
    with guards.explaining_failures(job.pairs_at_once(config)):
        budget.costs = measured_costs(job)
    done = first_stage(job)
    if budget.is_planning:
        kept, is_finished = processes.on_main(lambda: (job.run.read_kept(), job.checkpoint and job.run.is_finished))
        paid = not is_finished or has_paid(kept, job.plan.steps_before(done))
        job.plan = budget.planned(job.plan, done + bool(job.checkpoint), paid)
        if is_finished and job.plan.steps == job.run.model_step():
            why = "no further stage is of use in that time" if paid else "its last stage had stopped gaining"
            log.info(f"The run in {job.run.path} stays as it is, since {why}.")
            return False
        done += bool(is_finished)
    lines = "\n".join(budget.describe(job.plan, first_step(job), done))
    if processes.is_main:
        (show_plan or log.info)(lines)
    return True


def _training_sampler(task: Task, splits: Splits, earlier: resume.Earlier | None, warn: Warn) -> Sampler:
    if splits.stream:
        stream = task.stream_sampler(splits.stream, warn)
        stream.held_back = splits.held_back()
        return stream
    train = task.sampler(task.training_records(splits, warn), warn)
    if earlier and train.fingerprint() != earlier.launch.data_fingerprint:
        train = earlier_sampler(task, splits, earlier.launch.data_fingerprint) or train
    if not train.records:
        splits.check_training_set()
        raise task.why_unusable(splits.train)
    return train


def _facts(sampler: Sampler, val: Sampler | None, splits: Splits, config: Config, is_new: bool) -> DataFacts:
    """Images are opened only where their size can change the plan."""
    facts = sampler.facts()._replace(val_examples=val.epoch_size if val else 0, is_val_held_out=splits.holds_out)
    if sampler.records and config.has_captions and not len(splits.train.captions):
        has_labels = val and val.records and val.records.label_counts().any()
        classes = int((sampler.records.class_counts() > 0).sum())
        facts = facts._replace(classes=classes if has_labels or not val else 0)
    records, sides = sampler.records, []
    may_change = config.train.minutes if config.init else is_new
    if not (records and may_change and config.train.fit_to_data and "image" in config.towers):
        return facts
    for row in range(0, len(records), math.ceil(len(records) / _IMAGES_MEASURED)):
        with suppress(BadImage):
            sides.append(math.sqrt(math.prod(decode(records.image(row)).size)))
    patch = (
        None
        if config.init or config.keeps_teachers_images
        else model_config("image.name", config.image.name).get("patch_size")
    )
    return facts._replace(side=median(sides or [0]), patch=patch if isinstance(patch, int) else None)


def _validation_sampler(task: Task, splits: Splits, processes: Processes, has_started: bool) -> Sampler | None:
    """A validation set that cannot fill a batch of two has none."""
    try:
        val = task.sampler(scored.records, processes.warn, training=False) if (scored := splits.scored("val")) else None
    except TooFewLeft:
        if not has_started:
            raise
        processes.warn("The run has trained on nearly all of its validation set, so it goes on without one.")
        return None
    return val if val and val.records and val.epoch_size >= max(2, processes.count) else None


def _estimator(
    config: Config, own: OwnCode, trained_on: TrainedOn, processes: Processes
) -> InformationEstimator | None:
    if not config.information.every:
        return None
    scored = Splits(config.data, config.task.needs, True, own.datasets, trained_on).scored("val")
    return InformationEstimator(config, scored.records if scored else None, processes)


def _launch(plan: Plan, place: Place, sampler: Sampler, own: OwnCode, earlier: resume.Earlier | None) -> Launch:
    precision = choose_precision(plan.config.train.precision, place.device)
    new = Launch(plan.steps, place.processes.count, precision, sampler.fingerprint(), own.describe())
    before = earlier.launch if earlier else new
    return replace(
        new,
        preset=plan.layers.beneath_user(),
        set_by=before.set_by | plan.layers.set_by(),
        revisions=before.revisions,
        wrong_pairs=before.wrong_pairs,
        data_changed=before.data_changed or before.data_fingerprint != new.data_fingerprint,
    )


def _length(run: Run, config: Config) -> str:
    if resume.is_out_of_patience(run, config):
        return "train.patience"
    if config.train.minutes:
        return "train.minutes"
    return "train.epochs" if config.train.steps is None else "train.steps"


def _model(config: Config, checkpoint: Path | None, sampler: Sampler, initial: Model | None) -> Model:
    if checkpoint is None:
        return starting_model(config, sampler.captions(), sampler.records, initial)
    model = restore_model(checkpoint)
    if config.teacher and initial and not has_taught(initial, model):
        raise InputError(f"The weights of {config.teacher} have changed since this run began. Choose another --out.")
    return model
