"""`vtssl pretrain`: from settings to a finished run."""

import math
from pathlib import Path

from timm.layers import convert_sync_batchnorm

from vtssl.console import log
from vtssl.data.batching.samplers import Sampler
from vtssl.data.sources.splits import Splits
from vtssl.distributed import Processes, join_launch
from vtssl.errors import InputError
from vtssl.evaluation.information import InformationEstimator
from vtssl.features.cached_tower import CachedTower
from vtssl.kernels.precision import choose_precision, gpu_kernels
from vtssl.model import Model
from vtssl.runs import Run
from vtssl.settings.config import Config
from vtssl.training import checkpoints, resume, trackers
from vtssl.training.guards import explaining_failures
from vtssl.training.loop import Trainer
from vtssl.training.module import TrainingModule
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.step import Step
from vtssl.workflows.samplers import samplers


def pretrain(config: Config) -> Path:
    """Trains, resumes or extends the run that `config` describes, and returns its folder."""
    config = config.resolved()
    run = Run(Path(str(config.out)))
    trackers.check_installed(config)
    accelerator, processes = join_launch()
    precision = choose_precision(config.train.precision, accelerator.device)
    sampler, val = samplers(config, processes)
    estimator = (
        InformationEstimator(config, Splits(config.data, labels=True).val, processes)
        if config.information.every
        else None
    )
    launch = resume.Launch(_steps(config, sampler, processes), processes.count, precision, sampler.fingerprint())

    with resume.holding(run, processes):
        start = processes.on_main(lambda: resume.find_start(run, config, launch))
        if start.finished:
            length = "train.epochs" if config.train.steps is None else "train.steps"
            log.info(f"The run in {run.path} is finished. A greater {length} would extend it.")
            return run.path
        model = _starting_model(config, start.checkpoint, sampler).to(accelerator.device)
        if processes.count > 1 and model.device.type != "cpu" and not config.image.frozen_batch_norm:
            convert_sync_batchnorm(model)
        module = TrainingModule(model, config, precision)
        step = Step(module, accelerator.prepare(module), config, processes)
        progress = _restore(step, start.checkpoint)
        processes.on_main(lambda: resume.record_launch(run, config, launch))
        log.info(
            f"{run.path}: {launch.steps - progress.step} steps of {sampler.batch_size} pairs to take, "
            f"{sampler.epoch_size} an epoch, on {processes.count} x {model.device.type} in {precision}."
        )

        frozen = _frozen_towers(model, run, config, precision)
        val_data = BatchPipeline(val, model, frozen, config, processes, validating=True) if val else None
        train_data = BatchPipeline(sampler, model, frozen, config, processes)
        share = math.ceil(sampler.batch_size / processes.count)
        with explaining_failures(min(share, config.train.micro_batch_size or share)), gpu_kernels(precision, tune=True):
            Trainer(run, config, step, launch.steps, train_data, val_data, estimator, progress).train()
        processes.on_main(lambda: checkpoints.save_model(run, model, launch.steps))
    return run.path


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


def _starting_model(config: Config, checkpoint: Path | None, sampler: Sampler) -> Model:
    if checkpoint is None:
        return Model.build(config, sampler.captions(), sampler.records)
    if not checkpoint.exists():
        raise InputError(f"This machine cannot see {checkpoint}. To resume, all machines must share the run folder.")
    log.info(f"Resuming from {checkpoint}")
    return Model.restore(checkpoint)


def _frozen_towers(model: Model, run: Run, config: Config, precision: str) -> dict[str, CachedTower]:
    return {
        modality: CachedTower(
            model, modality, run.cache(config), config.data.cache_gigabytes, precision, config.train.micro_batch_size
        )
        for modality, tower in model.towers().items()
        if tower.frozen and config.has_captions
    }


def _restore(step: Step, checkpoint: Path | None) -> checkpoints.Progress:
    if checkpoint is None:
        return checkpoints.Progress()
    progress = checkpoints.read_progress(checkpoint)
    checkpoints.restore_optimizer(checkpoint, step.optimizer)
    if progress.scaler:
        step.scaler.load_state_dict(progress.scaler)
    return progress
