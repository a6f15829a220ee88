"""The training loop. It takes a step, and then asks the validator, the logger and the checkpointer."""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from vtssl.errors import Error, InputError, Interrupted
from vtssl.settings.config import Config
from vtssl.training import guards
from vtssl.training.checkpointer import Checkpointer
from vtssl.training.logger import Logger, Row, json_line
from vtssl.training.optimizer import learning_rate
from vtssl.training.own_code import Callback
from vtssl.training.pipeline import Batches, BatchPipeline
from vtssl.training.progress import Clock, Next
from vtssl.training.step import Step
from vtssl.training.stopping import NoDataInTime, StopRequests
from vtssl.training.validation import Validator


@dataclass
class Trainer:
    config: Config
    clock: Clock
    step: Step
    data: BatchPipeline
    validator: Validator
    logger: Logger
    checkpointer: Checkpointer
    callbacks: Sequence[Callback] = ()
    drawn: int = 0
    """The batches that earlier stages have taken from the same sampler."""

    def train(self) -> None:
        clock, validator, logger, processes = self.clock, self.validator, self.logger, self.step.processes
        has_callbacks = processes.on_main(lambda: bool(self.callbacks))
        then, shift = validator.begin(), self.drawn - clock.first
        with (
            StopRequests(processes.count) as stop,
            closing(self.checkpointer),
            closing(self.data.batches(range(clock.step + shift, clock.steps + shift))) as batches,
            logger.opened(),
        ):
            for data in (self.data, *validator.pipelines):
                data.waiting = stop.waiting
            logger.measure_information()
            while then is Next.GO_ON:
                row, then = self._take_step(batches, stop)
                row, then = self._validate(row, then, stop)
                logger.write(row, validator.status, validator.seconds)
                if has_callbacks:
                    self._call_back(row)
                # Measuring can outlast what a launcher leaves after a signal, so a checkpoint comes first.
                self.checkpointer.after_step(then, validator.found_best, is_needed=logger.is_measuring)
                if then is Next.PAUSE:
                    raise self._interrupted()
                logger.measure_information()

    def _take_step(self, batches: Batches, stop: StopRequests) -> tuple[Row, Next]:
        clock, progress, started = self.clock, self.clock.progress, time.perf_counter()
        try:
            batch, replaced = next(batches)
        except NoDataInTime as error:
            raise self._interrupted(saved=self._save_despite(error)) from None
        except Error as error:
            self._save_despite(error)
            raise
        waited = time.perf_counter() - started - self.data.encoding_seconds
        lr = learning_rate(clock.step - clock.first, clock.steps - clock.first, self.config.train)
        # A write that has failed stops all processes too, and the checkpointer then raises its error.
        outcome = self.step(batch, clock.step, lr, [replaced, stop() or self.checkpointer.has_failed, clock.is_late])
        bad_images, stopping, is_late = outcome.counts
        progress.step += 1
        clock.steps = progress.step if is_late else clock.steps
        progress.bad_images += bad_images
        row = self.logger.row(outcome, lr, time.perf_counter() - started, waited)
        guards.check_finite(outcome, progress, self.step.scaler, report=self.step.processes.is_main)
        guards.check_bad_images(progress, clock.epoch_size, clock.batch_size, self.config.data.max_bad_share)
        return row, Next.FINISH if clock.step == clock.steps else Next.PAUSE if stopping else Next.GO_ON

    def _validate(self, row: Row, then: Next, stop: StopRequests) -> tuple[Row, Next]:
        try:
            scores, then = self.validator.after_step(then, stop)
        except Error as error:
            if then is not Next.FINISH:  # The last step has no later one that would repeat its validation.
                self.logger.write(row)
                self._save_despite(error)
            raise
        return row | scores, then

    def _call_back(self, row: Row) -> None:
        def call_all() -> None:
            for callback in self.callbacks:
                callback(json.loads(json_line(row)))

        try:
            self.step.processes.on_main(call_all)
        except BaseException:  # Raising is how a callback stops a run, perhaps with sys.exit.
            self.checkpointer.save()
            raise

    def _save_despite(self, error: BaseException) -> bool:
        """A process cannot tell the others, which may be in a step. Wrong input saves nothing."""
        return not isinstance(error, InputError) and self.checkpointer.save_alone()

    def _interrupted(self, saved: bool = True) -> Interrupted:
        how = "and saved" if saved else "while waiting for data"
        return Interrupted(f"Stopped {how} at step {self.clock.step}. Repeat the command to resume.")
