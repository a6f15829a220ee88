"""The training loop."""

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from vtssl.console import Bar, log
from vtssl.tasks.batch import Batch
from vtssl.errors import Error, InputError, Interrupted
from vtssl.evaluation.information import InformationEstimator
from vtssl.storage.runs import Run
from vtssl.settings.config import Config
from vtssl.training import guards
from vtssl.training.checkpoints import Progress, Writer, begin_checkpoint, begin_model
from vtssl.training.information_log import InformationLog
from vtssl.training.metrics_log import MetricsLog, json_line
from vtssl.training.optimizer import learning_rate
from vtssl.training.own_code import Callback
from vtssl.training.pipeline import Batches, BatchPipeline
from vtssl.training.recall import Scores
from vtssl.training.selection import Selection
from vtssl.training.step import Outcome, Step
from vtssl.training.stopping import NoDataInTime, StopRequests
from vtssl.training.time_left import TimeLeft
from vtssl.training.trackers import open_trackers
from vtssl.training.validation import Validation

_SECONDS_BETWEEN_MODELS = 120


@dataclass
class Trainer:
    """Takes a run from its `progress` to `steps`, and validates, logs and saves checkpoints on the way."""

    run: Run
    config: Config
    step: Step
    steps: int
    train_data: BatchPipeline
    validation: Validation | None
    selection: Selection
    estimator: InformationEstimator | None
    progress: Progress
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        self._recall, self._checkpointed, self._model_saved = "", self.progress.step, time.monotonic()
        self._writer = Writer()

    def train(self) -> None:
        settings, progress, is_main = self.config.train, self.progress, self.step.processes.is_main
        epoch_size = self.train_data.sampler.epoch_size
        if self.validation and self.selection.keeps_best and self.steps and not progress.step:
            self.selection.begin(start := self.validation.score())
            self._announce(start)
        time_left = TimeLeft({s: n / self.step.processes.count for s, n in self.train_data.distinct_inputs().items()})
        if self.selection.is_owed:
            self._validate(bool, time_left)
        with (
            open_trackers(self.run, self.config, progress.step, is_main) as trackers,
            StopRequests(self.step.processes.count) as stop_requested,
            closing(self._writer),
            closing(self.train_data.batches(range(progress.step, self.steps))) as batches,
            Bar("Pretraining", self.steps, done=progress.step, show=is_main) as bar,
        ):
            metrics = MetricsLog(self.run.metrics, progress.step, trackers) if is_main else None
            has_callbacks = self.step.processes.on_main(lambda: bool(self.callbacks))
            information = InformationLog(self.run, self.estimator, self.step, progress.step, trackers)
            if self._is_due(self.config.information.every):
                information.measure(progress.step, self._epoch())
            stalls = guards.DataStallMonitor(self.train_data.workers, self.step.processes)
            for data in (self.train_data, *([self.validation.data] if self.validation else [])):
                data.waiting = stop_requested.waiting
            while progress.step < self.steps and not self.selection.is_out_of_patience:
                started = time.perf_counter()
                batch, replaced = self._next(batches, metrics)
                waited = time.perf_counter() - started - self.train_data.encoding_seconds
                lr = learning_rate(progress.step, self.steps, settings)
                # A write that has failed stops all processes too, and `_save` then raises its error.
                outcome = self.step(batch, progress.step, lr, [replaced, stop_requested() or self._writer.has_failed])
                seconds = time.perf_counter() - started
                bad_images, stopping = outcome.counts
                progress.step += 1
                progress.bad_images += bad_images
                stalls.note(waited, seconds)
                guards.check_finite(outcome, progress, self.step.scaler, report=is_main)
                guards.check_bad_images(progress, epoch_size, settings.batch_size, self.config.data.max_bad_share)

                last, measuring = progress.step == self.steps, self._is_due(self.config.information.every)
                due = self.validation is not None and self._is_due(settings.validate_every)
                validating = due and (last or not stopping)
                try:
                    validation, is_best = self._validate(stop_requested, time_left) if validating else ({}, False)
                except Error as error:
                    self.selection.is_owed = self.selection.steers
                    if metrics and not last:  # The last step has no later one that would repeat its validation.
                        metrics.write(self._row(outcome, lr, seconds, waited))
                        self._save_despite(error, metrics)
                    raise
                last |= self.selection.is_out_of_patience
                if due and not validation and self.selection.steers:
                    self.selection.is_owed, stopping, last = True, True, False
                row = self._row(outcome, lr, seconds, waited) | validation
                if metrics:
                    metrics.write(row)
                if has_callbacks:
                    self.step.processes.on_main(partial(self._call_back, row, metrics))
                status = f"loss {outcome.terms['loss']:.3f}{self._recall}"
                bar.advance(status=status, left=self._seconds_left(time_left, seconds))
                # Measuring can outlast what a launcher leaves after a signal, so the checkpoint comes first.
                if last or stopping or measuring or progress.step % settings.checkpoint_every == 0:
                    self.step.processes.on_main(partial(self._save, metrics, wait=last or bool(stopping)))
                if is_best and not (last or stopping):
                    self.step.processes.on_main(lambda: self._save_best(metrics))
                if stopping and not last:
                    raise self._interrupted()
                if measuring:
                    information.measure(progress.step, self._epoch())

    def _next(self, batches: Batches, metrics: MetricsLog | None) -> tuple[Batch, int]:
        """If no batch comes, what has been learned is saved."""
        try:
            return next(batches)
        except (NoDataInTime, Error) as error:
            self._save_despite(error, metrics)
            if isinstance(error, Error):
                raise
            raise self._interrupted(saved=self.step.processes.is_main) from None

    def _save_despite(self, error: BaseException, metrics: MetricsLog | None) -> None:
        """The main process cannot tell the others, which may be in a step. Wrong input saves nothing."""
        if self.step.processes.is_main and not isinstance(error, InputError):
            self._save(metrics)

    def _interrupted(self, saved: bool = True) -> Interrupted:
        how = "and saved" if saved else "while waiting for data"
        return Interrupted(f"Stopped {how} at step {self.progress.step}. Repeat the command to resume.")

    def _row(self, outcome: Outcome, lr: float, seconds: float, waited: float) -> dict[str, float]:
        row = {"step": self.progress.step, "epoch": self._epoch(), **outcome.terms, "lr": lr}
        row |= {"gradient_norm": outcome.gradient_norm, "skipped": not outcome.applied}
        row |= {"temperature": outcome.temperature, "pairs_per_second": self.config.train.batch_size / seconds}
        return row | {"data_seconds": waited}

    def _call_back(self, row: dict[str, float], metrics: MetricsLog | None) -> None:
        try:
            for callback in self.callbacks:
                callback(json.loads(json_line(row)))
        except BaseException:  # Raising is how a callback stops a run, perhaps with sys.exit.
            self._save(metrics)
            raise

    def _epoch(self) -> float:
        return round(self.progress.step * self.config.train.batch_size / self.train_data.sampler.epoch_size, 4)

    def _is_due(self, every: int | None) -> bool:
        """Whether this step is the first, the last, or the one that passes a multiple of `every` epochs."""
        rows, step = self.config.train.batch_size, self.progress.step
        epochs, into_epoch = divmod(step * rows, self.train_data.sampler.epoch_size)
        return every is not None and (step == self.steps or (into_epoch < rows and epochs % every == 0))

    def _validate(self, stop_requested: Callable[[], bool], time_left: TimeLeft) -> tuple[dict[str, float], bool]:
        """The validation's part of the row, and whether these are now the weights to keep."""
        cached, started = self.train_data.frozen.values(), time.perf_counter()
        filling = sum(tower.seconds for tower in cached)
        if self.validation is None or (scores := self.validation(stop_requested)) is None:
            return {}, False
        time_left.validation_seconds = time.perf_counter() - started - sum(t.seconds for t in cached) + filling
        self._announce(scores)
        row = {f"val_{name}": value for name, value in scores.metrics.items()}
        return row, self.selection.note(self.progress.step, scores)

    def _announce(self, scores: Scores) -> None:
        assert self.validation is not None
        self._recall = f"  mean recall {self.validation.mean_recall(scores):.3f}" if self.validation.recall else ""
        if self.step.processes.is_main:
            log.info(f"Step {self.progress.step} of {self.steps}: {self.validation.describe(scores)}")

    def _seconds_left(self, time_left: TimeLeft, seconds: float) -> float:
        data, steps = self.train_data, self.steps - self.progress.step
        time_left.note(seconds, data.new_inputs, {side: tower.cache.takes_more for side, tower in data.frozen.items()})
        epochs = steps * self.config.train.batch_size / data.sampler.epoch_size
        return time_left.seconds(steps, math.ceil(epochs / self.config.train.validate_every))

    def _save_best(self, metrics: MetricsLog | None) -> None:
        """Renews model/ now and then, so that a run which is stopped leaves its best weights ready to use."""
        if time.monotonic() - self._model_saved > _SECONDS_BETWEEN_MODELS:
            self._save(metrics, wait=False)
            self._writer.submit(begin_model(self.run, self.step.module.model, self.progress.step))
            self._model_saved = time.monotonic()

    def _save(self, metrics: MetricsLog | None, wait: bool = True) -> None:
        """Without `wait`, the checkpoint is written while training goes on."""
        if self._checkpointed != self.progress.step:
            self._writer.wait()
            self._checkpointed = self.progress.step
            if metrics:
                metrics.sync()
            model, keep = self.step.module.model, self.config.train.keep_checkpoints
            model.trained_on |= self.train_data.sampler.trained_on()  # A stream has read more by now.
            self._writer.submit(begin_checkpoint(self.run, model, self.step.stateful, self.progress, keep))
        if wait:
            self._writer.wait()
