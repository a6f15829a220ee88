"""The stage `train`: steps of gradient descent, and then the choice of the weights that become the run's model."""

import shutil
from contextlib import closing
from dataclasses import replace
from typing import Any

from vtssl.console import log
from vtssl.settings.plan import Stage
from vtssl.tasks.base import task_of
from vtssl.training import checkpoints
from vtssl.training.checkpointer import Checkpointer
from vtssl.training.job import BaseStage, Job
from vtssl.training.logger import Logger
from vtssl.training.loop import Trainer
from vtssl.training.module import TrainingModule
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.progress import Clock, Progress
from vtssl.training.recall import Recall
from vtssl.training.resume import SameImages
from vtssl.training.selection import Selection, verdict
from vtssl.training.step import Step
from vtssl.training.validation import Validation, Validator

_MOST_TO_CHOOSE_BY = 5000


class Optimisation(BaseStage):
    def __init__(self, job: Job, stage: Stage) -> None:
        super().__init__(job, stage)
        config, val = self.config, job.val and job.val.records
        self._task = task_of(config, job.own.transform)
        module = TrainingModule(job.model, config, job.launch.precision, job.own.terms).prepare()
        self._step = Step(module, job.place.data_parallel(module), config, self.processes)
        self._selection = Selection(job.model, config.train, val.identity() if val else "")
        images = SameImages(job.sampler.records)
        self._stateful = self._step.stateful | {"selection": self._selection, "images": images}
        progress = checkpoints.restore(job.checkpoint, self._stateful) if job.checkpoint else Progress(stage=stage.name)
        images.check(progress.bad_images > 0, self.processes.warn)
        self._clock = Clock(progress, stage.steps, config.train.batch_size, job.sampler.epoch_size)

    def run(self) -> None:
        job, config, clock, step = self.job, self.config, self._clock, self._step
        log.info(
            f"{job.run.path}: {clock.steps - clock.step} steps of {clock.batch_size} pairs to take, {clock.epoch_size} "
            f"an epoch, on {self.processes.count} x {job.model.device.type} in {job.launch.precision}."
        )
        frozen = job.frozen_parts(config)
        with closing(Validator(self._validation(frozen), self._selection, clock, config.train)) as validator:
            if job.checkpoint and not validator.resume(self.processes.on_main(job.run.read_kept)):
                self.processes.on_main(self._copy_kept_model)
            if not job.checkpoint and clock.steps:
                self.processes.on_main(self._keep_untrained)
            data = BatchPipeline(self._task, job.sampler, job.model, frozen, self.processes)
            logger = Logger(job.run, config, clock, step, data, job.estimator)
            checkpointer = Checkpointer(job, config.train, clock.progress, self._stateful, logger.sync)
            Trainer(config, clock, step, data, validator, logger, checkpointer, job.own.callbacks).train()
            kept = validator.choose()
        self.processes.on_main(lambda: self._save_kept(kept))

    def _validation(self, frozen: dict[str, Any]) -> Validation | None:
        model, val, config = self.job.model, self.job.val, self.config
        if val is None or val.records is None:
            if self._selection.steers:
                self.processes.warn(
                    "There is no validation set to choose by, so the last weights are kept. Set data.val."
                )
            return None
        has_retrieval = config.task.has_retrieval
        recall = Recall(model, val.records, frozen, self.processes, _MOST_TO_CHOOSE_BY) if has_retrieval else None
        data = BatchPipeline(self._task, val, model, frozen, self.processes, training=False)
        return Validation(self._step, data, recall, config.chooses_by_recall)

    def _keep_untrained(self) -> None:
        """Saves the starting weights as a run of no steps, which evaluations set beside the trained ones."""
        job, kept = self.job, self.job.run.untrained
        kept.record(self.config.changed({"out": str(kept.path), "train.steps": 0}), replace(job.launch, steps=0))
        # With train.keep best, they are the best so far.
        for run in (kept, job.run) if self._selection.keeps_best else (kept,):
            checkpoints.begin_model(run, job.model, 0, job.trained_on)()

    def _copy_kept_model(self) -> None:
        run = self.job.run
        shutil.copytree(run.model, copy := run.path / f"model-step-{run.model_step():08d}", dirs_exist_ok=True)
        log.warning(f"The weights that the run kept cannot be chosen again. They are in {copy}.")

    def _save_kept(self, kept: dict[str, Any]) -> None:
        job, taken = self.job, self._clock.step
        if taken < self._clock.steps:
            log.info(f"Stopped at step {taken}, after {self.config.train.patience} validations without a new best.")
        about = {"taken": taken, **kept, "metric": "mean_recall" if self.config.chooses_by_recall else "loss"}
        # Before the model, whose step then tells that this record is of it.
        if kept:
            job.run.write_kept(about)
        checkpoints.begin_model(job.run, job.model, taken, job.trained_on)()
        if "start" in kept:
            log.info(verdict(about))
