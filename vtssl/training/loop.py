"""The training loop."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from vtssl.console import Bar, log
from vtssl.errors import Interrupted
from vtssl.evaluation.information import InformationEstimator
from vtssl.runs import Run
from vtssl.settings.config import Config
from vtssl.training import guards
from vtssl.training.checkpoints import Progress, save_checkpoint
from vtssl.training.information_log import InformationLog
from vtssl.training.metrics_log import MetricsLog, json_line
from vtssl.training.optimizer import learning_rate
from vtssl.training.own_code import Callback
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.step import Outcome, Step
from vtssl.training.trackers import open_trackers


@dataclass
class Trainer:
    """Takes a run from its `progress` to `steps`, and validates, logs and saves checkpoints on the way."""

    run: Run
    config: Config
    step: Step
    steps: int
    train_data: BatchPipeline
    val_data: BatchPipeline | None
    estimator: InformationEstimator | None
    progress: Progress
    callbacks: Sequence[Callback] = ()

    def train(self) -> None:
        settings, progress, is_main = self.config.train, self.progress, self.step.processes.is_main
        epoch_size = self.train_data.sampler.epoch_size
        with (
            open_trackers(self.run, self.config, progress.step, is_main) as trackers,
            guards.stop_requests() as stop_requested,
            closing(self.train_data.batches(range(progress.step, self.steps))) as batches,
            Bar("Pretraining", self.steps, done=progress.step, show=is_main) as bar,
        ):
            metrics = MetricsLog(self.run.metrics, progress.step, trackers) if is_main else None
            has_callbacks = self.step.processes.on_main(lambda: bool(self.callbacks))
            information = InformationLog(self.run, self.estimator, self.step, progress.step, trackers)
            if self._is_due(self.config.information.every):
                information.measure(progress.step, self._epoch())
            stalls = guards.DataStallMonitor(self.train_data.workers, self.step.processes)
            while progress.step < self.steps:
                started = time.perf_counter()
                batch, replaced = next(batches)
                waited = time.perf_counter() - started - self.train_data.encoding_seconds
                lr = learning_rate(progress.step, self.steps, settings)
                outcome = self.step(batch, progress.step, lr, [replaced, stop_requested()])
                seconds = time.perf_counter() - started
                bad_images, stopping = outcome.counts
                progress.step += 1
                progress.bad_images += bad_images
                stalls.note(waited, seconds)
                guards.check_finite(outcome, progress, self.step.scaler, report=is_main)
                guards.check_bad_images(progress, epoch_size, settings.batch_size, self.config.data.max_bad_share)

                last, measuring = progress.step == self.steps, self._is_due(self.config.information.every)
                validating = self._is_due(settings.validate_every) and (last or not stopping)
                validation = self._validate(stop_requested) if validating else {}
                row = self._row(outcome, lr, seconds, waited) | validation
                if metrics:
                    metrics.write(row)
                if has_callbacks:
                    self.step.processes.on_main(partial(self._call_back, row, metrics))
                bar.advance(status=f"loss {outcome.terms['loss']:.3f}")
                # Measuring can outlast what a launcher leaves after a signal, so the checkpoint comes first.
                if last or stopping or measuring or progress.step % settings.checkpoint_every == 0:
                    self.step.processes.on_main(lambda: self._save(metrics))
                if stopping and not last:
                    raise Interrupted(f"Stopped and saved at step {progress.step}. Repeat the command to resume.")
                if measuring:
                    information.measure(progress.step, self._epoch())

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

    def _validate(self, stop_requested: Callable[[], bool]) -> dict[str, float]:
        """The validation losses. A signal gives them up, since a launcher leaves only seconds to save."""
        if self.val_data is None:
            return {}
        rows = self.val_data.sampler.batch_size
        count = math.ceil(self.val_data.sampler.epoch_size / rows)
        totals: Counter[str] = Counter()
        for batch, _ in self.val_data.batches(range(count)):
            if self.step.processes.sum(batch.keys.new_full((), stop_requested())):
                return {}
            totals.update(self.step.measure(batch, rows))
        means = {f"val_{name}": total / count for name, total in totals.items()}
        if self.step.processes.is_main:
            log.info(f"Step {self.progress.step} of {self.steps}: validation loss {means['val_loss']:.3f}")
        return means

    def _save(self, metrics: MetricsLog | None) -> None:
        if metrics:
            metrics.sync()
        model, keep = self.step.module.model, self.config.train.keep_checkpoints
        save_checkpoint(self.run, model, self.step.stateful, self.progress, keep)
