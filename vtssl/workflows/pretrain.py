"""`vtssl pretrain`: from settings to a finished run."""

import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm.layers import convert_sync_batchnorm

from vtssl.console import log, printing_in_notebooks
from vtssl.data.sampling.samplers import Sampler
from vtssl.tasks.augmentation.augment import NO_AUGMENTATION
from vtssl.tasks.augmentation.transform import Transform
from vtssl.data.records import Records, Warn
from vtssl.data.sources.splits import Splits
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.runtime.distributed import Processes
from vtssl.errors import InputError, checks_arguments
from vtssl.evaluation.information import InformationEstimator
from vtssl.network.cached import CachedTower, cached_part
from vtssl.formats.files import locked
from vtssl.runtime.kernels.precision import choose_precision, gpu_kernels
from vtssl.runtime.launch import join_launch
from vtssl.network.model import Model, load
from vtssl.storage.runs import Run
from vtssl.settings.config import Config
from vtssl.settings.layers import changed, on_preset, preset_values
from vtssl.tasks.base import Task, task_of
from vtssl.tasks.initial import implied_settings
from vtssl.tasks.sizing import sized_settings
from vtssl.tasks.terms.user import Term
from vtssl.network.towers.base import AT_ONCE
from vtssl.training import advice, checkpoints, resume, trackers
from vtssl.training.fitted_heads import fit_heads
from vtssl.training.guards import explaining_failures
from vtssl.training.loop import Trainer
from vtssl.training.module import TrainingModule
from vtssl.training.own_code import Callback, OwnCode, given_datasets
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.recall import Recall
from vtssl.training.same_images import SameImages
from vtssl.training.selection import Selection, verdict
from vtssl.training.step import Step
from vtssl.training.validation import Validation
from vtssl.workflows.history import earlier_sampler, trained_on_so_far

# The most validation images whose recall chooses the model, and the ridge and power of fitted heads.
_MOST_TO_CHOOSE_BY, _MOST_TO_FIT_BY = 5000, 2000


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

    `dataset` and `val_dataset` are sequences of mappings, such as Hugging Face Datasets. A row has an `image` (a path,
    bytes, a PIL image or a uint8 array), a `caption` or `captions`, and perhaps a `label`. `transform` maps a PIL image
    to a PIL image before vtssl's own augmentation. `terms` are added to the loss, and logged under their names. Each of
    the `callbacks` gets each row of metrics.jsonl. To resume, pass the same data sets, transform and terms again.
    """
    if not isinstance(config, Config):
        raise InputError('vtssl.pretrain takes a Config, such as vtssl.Config.load("coco", {"train.epochs": 3}).')
    own = OwnCode(given_datasets(config, dataset, val_dataset), transform, terms or {}, callbacks or ())
    own.check(config)
    trackers.check_installed(config)
    device, processes = place = join_launch(config.device, training=True)
    run = Run(Path(str(config.resolved().out)))
    stored = processes.on_main(lambda: resume.check_folder(run, config, own.describe()))
    # A run that has started has what its model and its data implied among its preset's values already.
    preset, init = stored or preset_values(config.preset), config.resolved().init
    initial = load(init) if init and not (stored and stored.get("init") == init) else None
    preset = preset | implied_settings(initial, config.resolved()) if initial else preset

    def settled() -> Config:
        whole = on_preset(asked, preset).resolved()
        return whole if dataset is None else replace(whole, data=replace(whole.data, root=None))

    asked = config
    config = settled()
    earlier = processes.on_main(lambda: resume.stored_launch(run))
    trained_on: TrainedOn = processes.on_main(lambda: trained_on_so_far(run, config, own.datasets))
    splits = Splits(config.data, config.task.needs, datasets=own.datasets, trained_on=trained_on)
    sampler = _training_sampler(task_of(config), splits, earlier, processes.warn)
    if config.train.fit_to_data and not stored:
        preset = preset | sized_settings(config, preset, sampler)
        config = settled()
        sampler.batch_size = config.train.batch_size
    val = _validation_sampler(task_of(config), splits, processes)

    task, precision = task_of(config, transform), choose_precision(config.train.precision, device)
    labelled = Splits(config.data, config.task.needs, True, own.datasets, trained_on)
    estimator = InformationEstimator(config, _unseen(labelled), processes) if config.information.every else None
    steps = _steps(config, sampler, processes)
    advice.check_device(config, device, processes)
    launch = resume.Launch(steps, processes.count, precision, sampler.fingerprint(), own.describe(), preset)

    with ExitStack() as held:
        busy = f"Another run is training in {run.path}. Stop it, or choose another --out."
        processes.on_main(lambda: held.enter_context(locked(run.path, busy)))
        start = processes.on_main(lambda: resume.find_start(run, config, launch))
        if start.finished:
            length = "train.epochs" if config.train.steps is None else "train.steps"
            length = "train.patience" if resume.is_out_of_patience(run, config) else length
            log.info(f"The run in {run.path} is finished. A greater {length} would extend it.")
            return run.path
        model = _starting_model(task, start.checkpoint, sampler, initial).to(device)
        del initial
        model.trained_on = trained_on
        revisions = earlier.revisions if earlier and start.checkpoint else resume.loaded_revisions(config)
        launch = replace(launch, revisions=revisions)
        if (
            processes.count > 1
            and device.type != "cpu"
            and config.train.sync_batch_norm
            and not config.image.frozen_batch_norm
        ):
            convert_sync_batchnorm(model)
        module = TrainingModule(model, config, precision, own.terms).prepare()
        step = Step(module, place.data_parallel(module), config, processes)
        selection = step.stateful["selection"] = Selection(model, config.train, _identity(val))
        same_images = step.stateful["images"] = SameImages(sampler.records)
        progress = checkpoints.restore(start.checkpoint, step.stateful) if start.checkpoint else checkpoints.Progress()
        same_images.check(progress.bad_images > 0, processes.warn)
        advice.check_length(config, steps, processes)
        task.warn_of_data(model, sampler, processes.warn)
        processes.on_main(lambda: resume.record_launch(run, config, launch))
        log.info(
            f"{run.path}: {steps - progress.step} steps of {sampler.batch_size} pairs to take, "
            f"{sampler.epoch_size} an epoch, on {processes.count} x {model.device.type} in {precision}."
        )

        frozen = _frozen_parts(model, run, config, precision)
        validation = _validation(task, val, step, frozen)
        if validation:
            held.callback(validation.close)
        share = math.ceil(sampler.batch_size / processes.count)
        at_once = min(share, config.train.micro_batch_size or share)
        with explaining_failures(at_once), gpu_kernels(precision, tune=True):
            if not start.checkpoint and config.fits_heads:
                whole = BatchPipeline(task_of(_for_fitting(config, sampler)), sampler, model, frozen, processes)
                recall = Recall(model, val.records, frozen, processes, _MOST_TO_FIT_BY) if val and val.records else None
                fit_heads(model, whole, recall, processes, min(at_once, AT_ONCE["image"]))
                model.trained_on |= sampler.trained_on()
            chosen = processes.on_main(run.read_kept)
            if start.checkpoint and validation and not selection.resume(progress.step, chosen, validation.score):
                processes.on_main(lambda: _copy_kept_model(run))
            if not start.checkpoint and steps:
                processes.on_main(lambda: _keep_untrained(run, model, config, launch))
            data = BatchPipeline(task, sampler, model, frozen, processes)
            Trainer(run, config, step, steps, data, validation, selection, estimator, progress, own.callbacks).train()
            kept = selection.choose(progress.step, validation.score) if validation else {}
        processes.on_main(lambda: _save_kept(run, model, config, steps, progress.step, kept))
    return run.path


def _training_sampler(task: Task, splits: Splits, earlier: resume.Launch | None, warn: Warn) -> Sampler:
    if splits.stream:
        stream = task.stream_sampler(splits.stream, warn)
        stream.held_back = splits.held_back()
        return stream
    train = task.sampler(splits.train, warn)
    if earlier and train.fingerprint() != earlier.data_fingerprint:
        train = earlier_sampler(task, splits, earlier.data_fingerprint) or train
    if not train.records:
        splits.check_training_set()
        raise task.why_unusable(splits.train)
    splits.warn_if_outdated(warn)
    return train


def _unseen(splits: Splits) -> Records | None:
    return scored.records if (scored := splits.scored("val")) else None


def _identity(val: Sampler | None) -> str:
    return val.records.identity() if val and val.records else ""


def _validation_sampler(task: Task, splits: Splits, processes: Processes) -> Sampler | None:
    """A validation set that cannot fill a batch of two has none."""
    val = task.sampler(records, processes.warn, training=False) if (records := _unseen(splits)) else None
    if not (val and val.records and val.epoch_size >= max(2, processes.count)):
        return None
    val.batch_size = min(val.batch_size, val.epoch_size)
    return val


def _steps(config: Config, sampler: Sampler, processes: Processes) -> int:
    train, images = config.train, sampler.epoch_size
    steps = train.steps if train.steps is not None else math.ceil(train.epochs * images / train.batch_size)
    if steps and train.batch_size > images:
        raise InputError(
            f"train.batch_size is {train.batch_size}, but there are {images} training {sampler.unit}, and a batch "
            f"holds each once. Set --train.batch_size {images} or less."
        )
    if train.batch_size < processes.count:
        raise InputError(f"train.batch_size is the batch of all {processes.count} processes together. Raise it.")
    return steps


def _starting_model(task: Task, checkpoint: Path | None, sampler: Sampler, initial: Model | None) -> Model:
    if checkpoint is None:
        return task.build_model(sampler.captions(), sampler.records, initial)
    if not checkpoint.exists():
        raise InputError(f"This machine cannot see {checkpoint}. To resume, all machines must share the run folder.")
    log.info(f"Resuming from {checkpoint}")
    return Model.restore(checkpoint)


def _keep_untrained(run: Run, model: Model, config: Config, launch: resume.Launch) -> None:
    """Saves the starting weights as a run of no steps, which evaluations set beside the trained ones."""
    kept = run.untrained
    resume.record_launch(kept, changed(config, {"out": str(kept.path), "train.steps": 0}), replace(launch, steps=0))
    checkpoints.save_model(kept, model, 0)
    if config.train.keep == "best":  # They are the best so far.
        checkpoints.save_model(run, model, 0)


def _copy_kept_model(run: Run) -> None:
    shutil.copytree(run.model, copy := run.path / f"model-step-{run.model_step():08d}", dirs_exist_ok=True)
    log.warning(f"No checkpoint has the weights that the run kept, so they cannot be chosen again. They are in {copy}.")


def _save_kept(run: Run, model: Model, config: Config, steps: int, taken: int, kept: dict[str, Any]) -> None:
    if taken < steps:
        log.info(f"Stopped at step {taken}, after {config.train.patience} validations without a new best.")
    about = {"taken": taken} | kept
    about["metric"] = "mean_recall" if config.chooses_by_recall else "loss"
    # Before the model, whose step then tells that this record is of it.
    if kept:
        run.write_kept(about)
    checkpoints.save_model(run, model, taken)
    if "start" in kept:
        log.info(verdict(about))


def _frozen_parts(model: Model, run: Run, config: Config, precision: str) -> dict[str, CachedTower]:
    settings = run.cache(config), config.data.cache_gigabytes, precision, config.train.micro_batch_size
    return {side: part for side in model.towers() if (part := cached_part(model, side, *settings))}


def _validation(task: Task, val: Sampler | None, step: Step, frozen: Mapping[str, CachedTower]) -> Validation | None:
    model, processes, train = step.module.model, step.processes, task.config.train
    if val is None or val.records is None:
        if train.keep == "best" or train.patience:
            processes.warn("There is no validation set to choose by, so the last weights are kept. Set data.val.")
        return None
    has_retrieval = task.config.task.has_retrieval
    recall = Recall(model, val.records, frozen, processes, _MOST_TO_CHOOSE_BY) if has_retrieval else None
    data = BatchPipeline(task, val, model, frozen, processes, training=False)
    return Validation(step, data, recall, task.config.chooses_by_recall)


def _for_fitting(config: Config, sampler: Sampler) -> Config:
    """Heads are fitted to whole images and, within reason, to all of their captions."""
    most = min(8, int(sampler.records.caption_counts().max())) if sampler.records else 1
    data = replace(config.data, captions_per_image=max(most, config.data.captions_per_image))
    return replace(config, data=data, augment=NO_AUGMENTATION)
