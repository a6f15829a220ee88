"""`vtssl pretrain`: from settings to a finished run."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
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
from vtssl.network.loading import load
from vtssl.network.model import Model
from vtssl.network.starting import implied_settings, starting_model
from vtssl.network.towers.hub import read_config
from vtssl.network.trainable import synchronise_batch_norm
from vtssl.registry import STAGES, resolve
from vtssl.runtime.distributed import Processes
from vtssl.runtime.kernels.precision import choose_precision, gpu_kernels
from vtssl.runtime.launch import Place, join_launch
from vtssl.settings.config import Config
from vtssl.settings.layers import Layers
from vtssl.settings.plan import DataFacts, Plan, make_plan
from vtssl.storage.runs import Launch, Run
from vtssl.tasks.augmentation.transform import Transform
from vtssl.tasks.base import Task, task_of
from vtssl.tasks.terms.user import Term
from vtssl.training import guards, resume, trackers
from vtssl.training.checkpoints import read_progress
from vtssl.training.job import Job
from vtssl.training.own_code import Callback, OwnCode, given_datasets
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
    own.check(config)
    trackers.check_installed(config)
    device, processes = place = join_launch(config.device, training=True)
    run = Run(Path(str(config.resolved().out)))
    earlier = processes.on_main(lambda: resume.check_folder(run, config, own.describe()))
    stored = earlier and earlier.launch.preset
    layers = Layers.of(config if dataset is None else config.changed({"data.root": None}), stored)
    # These settings are enough to read the starting model and the data. The plan adds what those imply.
    asked, is_new = layers.config().resolved(), layers.preset is not stored
    initial = load(asked.init) if asked.init and (is_new or layers.preset["init"] != asked.init) else None
    layers = replace(layers, model=implied_settings(initial, asked) if initial else {})
    trained_on: TrainedOn = processes.on_main(lambda: trained_on_so_far(run, asked, own.datasets))
    splits = Splits(asked.data, asked.task.needs, datasets=own.datasets, trained_on=trained_on)
    sampler = _training_sampler(task_of(asked), splits, earlier, processes.warn)
    plan = make_plan(layers, _facts(sampler, asked, is_new), is_new, earlier and earlier.steps_for(asked))

    sampler.batch_size = plan.config.train.batch_size
    val = _validation_sampler(task_of(plan.config), splits, processes, has_started=earlier is not None)
    estimator = _estimator(plan.config, own, trained_on, processes)
    launch = _launch(plan, place, sampler, own, earlier)
    guards.check_device(plan.config, device, processes)
    with ExitStack() as held:
        busy = f"Another run is training in {run.path}. Stop it, or choose another --out."
        processes.on_main(lambda: held.enter_context(locked(run.path, busy)))
        finished, checkpoint = processes.on_main(lambda: resume.find_start(run, plan.config, launch))
        if finished:
            log.info(f"The run in {run.path} is finished. A greater {_length(run, plan.config)} would extend it.")
            return run.path
        model = _model(plan.config, checkpoint, sampler, initial).to(device)
        del initial
        launch = launch if checkpoint else replace(launch, revisions=resume.loaded_revisions(plan.config))
        _run(plan, Job(run, launch, place, own, model, sampler, val, estimator, checkpoint, trained_on))
    return run.path


def _run(plan: Plan, job: Job) -> None:
    config, (device, processes) = plan.config, job.place
    guards.check_length(config, plan.steps, processes)
    task_of(config).warn_of_data(job.model, job.sampler, processes.warn)
    synchronised = config.train.sync_batch_norm and not config.image.frozen_batch_norm
    if synchronised and processes.count > 1 and device.type != "cpu":
        synchronise_batch_norm(job.model)
    for stage in plan.stages_from(read_progress(job.checkpoint)["stage"] if job.checkpoint else None):
        work = resolve(STAGES[stage.name])(job, stage)
        processes.on_main(lambda: job.run.record(config, job.launch))
        with guards.explaining_failures(job.pairs_at_once(config)), gpu_kernels(job.launch.precision, tune=True):
            work.run()
        job.checkpoint = None


def _training_sampler(task: Task, splits: Splits, earlier: resume.Earlier | None, warn: Warn) -> Sampler:
    if splits.stream:
        stream = task.stream_sampler(splits.stream, warn)
        stream.held_back = splits.held_back()
        return stream
    train = task.sampler(splits.train, warn)
    if earlier and train.fingerprint() != earlier.launch.data_fingerprint:
        train = earlier_sampler(task, splits, earlier.launch.data_fingerprint) or train
    if not train.records:
        splits.check_training_set()
        raise task.why_unusable(splits.train)
    return train


def _facts(sampler: Sampler, config: Config, is_new: bool) -> DataFacts:
    """Images are opened only where their size can change the plan."""
    records, sides = sampler.records, []
    if not (records and is_new and config.train.fit_to_data and "image" in config.towers and not config.init):
        return sampler.facts()
    for row in range(0, len(records), math.ceil(len(records) / _IMAGES_MEASURED)):
        with suppress(BadImage):
            sides.append(math.sqrt(math.prod(decode(records.image(row)).size)))
    patch = (read_config("image.name", config.image.name, "config.json") or {}).get("patch_size")
    return sampler.facts()._replace(side=median(sides or [0]), patch=patch if isinstance(patch, int) else None)


def _validation_sampler(task: Task, splits: Splits, processes: Processes, has_started: bool) -> Sampler | None:
    """A validation set that cannot fill a batch of two has none."""
    try:
        val = task.sampler(scored.records, processes.warn, training=False) if (scored := splits.scored("val")) else None
    except TooFewLeft:
        if not has_started:
            raise
        processes.warn("The run has trained on nearly all of its validation set, so it goes on without one.")
        return None
    if not (val and val.records and val.epoch_size >= max(2, processes.count)):
        return None
    val.batch_size = min(val.batch_size, val.epoch_size)
    return val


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
        stages=[{"name": stage.name, "steps": stage.steps} for stage in plan.stages],
        revisions=before.revisions,
        data_changed=before.data_changed or before.data_fingerprint != new.data_fingerprint,
    )


def _length(run: Run, config: Config) -> str:
    if resume.is_out_of_patience(run, config):
        return "train.patience"
    return "train.epochs" if config.train.steps is None else "train.steps"


def _model(config: Config, checkpoint: Path | None, sampler: Sampler, initial: Model | None) -> Model:
    if checkpoint is None:
        return starting_model(config, sampler.captions(), sampler.records, initial)
    if not checkpoint.exists():
        raise InputError(f"This machine cannot see {checkpoint}. To resume, all machines must share the run folder.")
    log.info(f"Resuming from {checkpoint}")
    return restore_model(checkpoint)
