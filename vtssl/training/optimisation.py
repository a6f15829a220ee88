"""The stage `train`: steps of gradient descent, and then the choice of the best weights so far."""

import shutil
from contextlib import closing
from typing import Any

from vtssl.console import log
from vtssl.network.trainable import set_temperature
from vtssl.runtime.sharded import mesh_of
from vtssl.tasks.base import task_of
from vtssl.training import checkpoints, start
from vtssl.training.checkpointer import Checkpointer
from vtssl.training.classes import Accuracy
from vtssl.training.job import BaseStage, Job, Kept
from vtssl.training.logger import Logger
from vtssl.training.loop import Trainer
from vtssl.training.module import TrainingModule
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.progress import Clock
from vtssl.training.recall import Recall, Scores
from vtssl.training.resume import SameImages
from vtssl.training.step import Step
from vtssl.training.validation import Validation, Validator


class Optimisation(BaseStage):
    def __init__(self, job: Job, index: int) -> None:
        super().__init__(job, index)
        config, plan, first = self.config, job.plan, job.plan.steps_before(index)
        self._task = task_of(config, job.own.transform)
        self._is_at_start = not job.checkpoint and (job.selection.go_on() or not first)
        module = TrainingModule(job.model, config, job.launch.precision, job.own.terms).prepare()
        if first + self.stage.steps:  # While the weights are still whole.
            start.keep_start(job, wait=True)
        self._frozen = job.frozen_parts(config)
        self._step = Step(job.parallel(module, self._frozen), config, self.processes)
        job.selection.follow(config.train, job.val_identity())
        images = SameImages(job.sampler.records)
        self._stateful = self._step.stateful | {"selection": job.selection, "images": images}
        if job.checkpoint:
            job.progress = checkpoints.restore(job.checkpoint, self._stateful, mesh_of(job.model))
        images.check(job.progress.bad_images > 0, self.processes.warn)
        trained = [own for own in plan.stages[:index] if own.trains]
        epochs = sum(own.steps * own.config.train.batch_size / (own.images or plan.data.examples) for own in trained)
        sizes = config.train.batch_size, job.sampler.epoch_size
        self._clock = Clock(job.progress, first + self.stage.steps, *sizes, first, epochs)

    def run(self) -> Kept:
        job, config, clock, step = self.job, self.config, self._clock, self._step
        where = f"{self.processes.count} x {job.model.device.type} in {job.launch.precision}"
        log.info(
            f"{job.run.path}: {clock.steps - clock.step} steps of {clock.batch_size} pairs to take, {clock.epoch_size} "
            f"an epoch, on {where}{', sharded' * bool(mesh_of(job.model))}."
        )
        frozen, planned = self._frozen, clock.steps
        clock.deadline = job.budget.last_step_by(self.stage)
        with closing(Validator(self._validation(frozen), job.selection, clock, config.train)) as validator:
            self._begin(validator)
            data = BatchPipeline(self._task, job.sampler, job.model, frozen, self.processes)
            logger = Logger(job.run, config, clock, step, data, job.estimator)
            checkpointer = Checkpointer(job, config.train, clock.progress, self._stateful, logger.sync)
            drawn = job.plan.drawn_before(self.index)
            Trainer(config, clock, step, data, validator, logger, checkpointer, job.own.callbacks, drawn).train()
            if clock.steps < planned:
                log.info(f"The time is up, so training ends at step {clock.step} of {planned}.")
                cut = self.stage._replace(steps=clock.steps - clock.first)
                job.plan = job.plan.with_stages([*job.plan.stages[: self.index], cut])
                job.record()
            elif clock.step < planned:
                log.info(f"Stopped at step {clock.step}, after {config.train.patience} validations without a new best.")
            kept = validator.choose()
        step.close()
        return kept and kept | {"metric": self._scorer.metric if config.chooses_by_recall else "loss"}

    def _begin(self, validator: Validator) -> None:
        job = self.job
        validator.score_earlier(self._score_saved_start if start.is_resized(job) else None)
        if job.checkpoint:
            chosen = self.processes.on_main(lambda: job.run.read_kept() if job.run.is_finished else {})
            if not validator.resume(chosen):
                self.processes.on_main(self._copy_kept_model)
        # Until now the model had the temperature of its start, which may be kept as it was.
        if self._is_at_start and (self._clock.steps or job.plan.is_set_by_user("objective.temperature")):
            set_temperature(job.model, self.config.objective.temperature)

    @property
    def _scorer(self) -> type[Recall]:
        return Accuracy if self.job.plan.classifies else Recall

    def _score_saved_start(self) -> Scores:
        return start.start_scores(self.job, self.config, start.saved_start(self.job, self.processes))

    def _validation(self, frozen: dict[str, Any]) -> Validation | None:
        job, val, config = self.job, self.job.val, self.config
        if val is None or val.records is None:
            if job.selection.steers:
                self.processes.warn(
                    "There is no validation set to choose by, so the last weights are kept. Set data.val."
                )
            return None
        recall = start.recall_of(job, config, kind=self._scorer, frozen=frozen) if config.task.has_retrieval else None
        data = BatchPipeline(self._task, val, job.model, frozen, self.processes, training=False)
        settles = job.plan.classifies or config.objective.bound != "sigmoid"
        return Validation(self._step, data, recall, config.chooses_by_recall, settles)

    def _copy_kept_model(self) -> None:
        run = self.job.run
        shutil.copytree(run.model, copy := run.path / f"model-step-{run.model_step():08d}", dirs_exist_ok=True)
        log.warning(f"The weights that the run kept cannot be chosen again. They are in {copy}.")
