"""`vtssl pretrain`: from settings to a finished run."""

import math
from collections.abc import Iterable
from pathlib import Path

from timm.layers import convert_sync_batchnorm

from vtssl.config import Config
from vtssl.console import log
from vtssl.data.pairs import PAIRS
from vtssl.data.sampler import ClassSampler, Sampler
from vtssl.data.shards.stream import StreamSampler
from vtssl.data.sources import Splits, manifest_hint
from vtssl.distributed import Processes, join_launch
from vtssl.errors import InputError
from vtssl.evaluation.cached import CachedTower
from vtssl.evaluation.information import Gauge
from vtssl.model import Model
from vtssl.runs import Run
from vtssl.towers.precision import choose_precision, gpu_kernels
from vtssl.training import checkpoints, resume, trackers
from vtssl.training.feed import Feed
from vtssl.training.guards import explaining_failures
from vtssl.training.learner import Learner
from vtssl.training.loop import Trainer
from vtssl.training.step import Step


def pretrain(config: Config) -> Path:
    """Trains, resumes or extends the run that `config` describes, and returns its folder."""
    config = config.resolved()
    run = Run(Path(str(config.out)))
    trackers.check_installed(config)
    accelerator, processes = join_launch()
    precision = choose_precision(config.train.precision, accelerator.device)
    sampler, val = _read_data(config, processes)
    gauge = Gauge(config, Splits(config.data, labels=True).val, processes) if config.information.every else None
    launch = resume.Launch(_steps(config, sampler, processes), processes.count, precision, sampler.fingerprint())

    with resume.holding(run, processes):
        start = processes.on_main(lambda: resume.find_start(run, config, launch))
        if start.finished:
            length = "train.epochs" if config.train.steps is None else "train.steps"
            log.info(f"The run in {run.path} is finished. A greater {length} would extend it.")
            return run.path
        model = _starting_model(config, start.checkpoint, sampler.captions()).to(accelerator.device)
        if processes.count > 1 and model.device.type != "cpu" and not config.image.frozen_batch_norm:
            convert_sync_batchnorm(model)
        learner = Learner(model, config, precision)
        step = Step(learner, accelerator.prepare(learner), config, processes)
        progress = _restore(step, start.checkpoint)
        processes.on_main(lambda: resume.record_launch(run, config, launch))
        log.info(
            f"{run.path}: {launch.steps - progress.step} steps of {sampler.batch_size} pairs to take, "
            f"{sampler.epoch_size} an epoch, on {processes.count} x {model.device.type} in {precision}."
        )

        frozen = _frozen_towers(model, run, config, precision)
        val_data = Feed(val, model, frozen, config, processes, validating=True) if val else None
        train_data = Feed(sampler, model, frozen, config, processes)
        share = math.ceil(sampler.batch_size / processes.count)
        with explaining_failures(min(share, config.train.micro_batch_size or share)), gpu_kernels(precision, tune=True):
            Trainer(run, config, step, launch.steps, train_data, val_data, gauge, progress).train()
        processes.on_main(lambda: checkpoints.save_model(run, model, launch.steps))
    return run.path


def _read_data(config: Config, processes: Processes) -> tuple[Sampler, Sampler | None]:
    splits, kind = Splits(config.data), PAIRS[config.data.pairs]
    val = None
    if splits.val and (records := kind.usable(splits.val, processes.warn)):
        val = kind.sampler(records, config.train.batch_size, config.seed)
        val.batch_size = min(val.batch_size, val.epoch_size)
        val = val if val.epoch_size >= max(2, processes.count) else None
    if splits.stream:
        return StreamSampler(splits.stream, config.data, config.train.batch_size, config.seed), val
    train = kind.usable(splits.train, processes.warn)
    if not train:
        raise InputError(
            f"No image of {train.source} has a caption.{manifest_hint(train.source)} "
            "If a manifest's captions are in a column with an unusual name, set data.caption_column."
        )
    splits.warn_of_overlap(processes.warn)
    return kind.sampler(train, config.train.batch_size, config.seed), val


def _steps(config: Config, sampler: Sampler, processes: Processes) -> int:
    train, images = config.train, sampler.epoch_size
    what = "classes" if isinstance(sampler, ClassSampler) else "images"
    steps = train.steps if train.steps is not None else math.ceil(train.epochs * images / train.batch_size)
    if steps and train.batch_size > images:
        raise InputError(
            f"train.batch_size is {train.batch_size}, but there are {images} training {what}, and a batch holds "
            f"each once. Set --train.batch_size {images} or less."
        )
    if train.batch_size < processes.count:
        raise InputError(f"train.batch_size is the batch of all {processes.count} processes together. Raise it.")
    return steps


def _starting_model(config: Config, checkpoint: Path | None, captions: Iterable[str]) -> Model:
    if checkpoint is None:
        return Model.build(config, captions)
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
        if tower.frozen and model.text_tower
    }


def _restore(step: Step, checkpoint: Path | None) -> checkpoints.Progress:
    if checkpoint is None:
        return checkpoints.Progress()
    progress = checkpoints.read_progress(checkpoint)
    checkpoints.restore_optimizer(checkpoint, step.optimizer)
    if progress.scaler:
        step.scaler.load_state_dict(progress.scaler)
    return progress
