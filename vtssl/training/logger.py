"""What training reports as it goes: metrics.jsonl, information.jsonl, the trackers and the progress bar."""

import json
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from vtssl.console import Bar, log
from vtssl.evaluation.information import InformationEstimator
from vtssl.formats.files import FORMAT_VERSION, atomic, not_ours, read_rows, sync
from vtssl.settings.config import Config
from vtssl.storage.runs import Run
from vtssl.training.guards import DataStallMonitor
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.progress import Clock
from vtssl.training.step import Outcome, Step
from vtssl.training.trackers import open_trackers

Row = dict[str, float]
_RECENT = 20


class Logger:
    """Every process calls it, and only the main one writes. Training goes as it would without it."""

    def __init__(
        self,
        run: Run,
        config: Config,
        clock: Clock,
        step: Step,
        data: BatchPipeline,
        estimator: InformationEstimator | None,
    ) -> None:
        self._run, self._config, self._clock, self._step, self._data = run, config, clock, step, data
        self._estimator, self._processes = estimator, step.processes
        self._stalls = DataStallMonitor(data.workers, step.processes)
        self._time_left = TimeLeft({side: n / step.processes.count for side, n in data.distinct_inputs().items()})

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lines after the present step are dropped, since they may be of weights that a crash lost."""
        run, clock, is_main = self._run, self._clock, self._processes.is_main
        is_ours = self._processes.on_main(lambda: _is_our_log(run.information))
        if self._estimator and not is_ours:
            raise not_ours(run.information)
        with (
            open_trackers(run, self._config, clock.step, is_main) as trackers,
            Bar("Pretraining", clock.steps, done=clock.step, show=is_main) as self._bar,
        ):
            has_information = is_main and is_ours and (self._estimator or run.information.exists())
            self._metrics = MetricsLog(run.metrics, clock.step, trackers) if is_main else None
            self._information = MetricsLog(run.information, clock.step, trackers) if has_information else None
            yield

    def row(self, outcome: Outcome, lr: float, seconds: float, waited: float) -> Row:
        """Notes the step that was just taken, and returns its line of metrics.jsonl."""
        clock, storing = self._clock, {side: own.cache.store.takes_more for side, own in self._data.frozen.items()}
        self._stalls.note(waited, seconds)
        self._time_left.note(seconds, self._data.new_inputs, storing)
        row = {"step": clock.step, "epoch": clock.epoch, **outcome.terms, "lr": lr}
        row |= {"gradient_norm": outcome.gradient_norm, "skipped": not outcome.applied}
        row |= {"temperature": outcome.temperature, "pairs_per_second": clock.batch_size / seconds}
        return row | {"data_seconds": waited}

    def write(self, row: Row, status: str = "", validation_seconds: float = 0) -> None:
        if self._metrics:
            self._metrics.write(row)
        clock, self._time_left.validation_seconds = self._clock, validation_seconds
        epochs = (steps := clock.steps - clock.step) * clock.batch_size / clock.epoch_size
        left = self._time_left.seconds(steps, math.ceil(epochs / self._config.train.validate_every))
        self._bar.advance(status=f"loss {row['loss']:.3f}{status}", left=left)

    def sync(self) -> None:
        sync(self._run.metrics)

    @property
    def is_measuring(self) -> bool:
        return self._clock.is_due(self._config.information.every)

    def measure_information(self) -> None:
        """Estimates what the features keep and discard, if that is due and has not been done."""
        step, log_file = self._clock.step, self._run.information
        if not (self._estimator and self.is_measuring):
            return
        if self._processes.on_main(lambda: step in {row["step"] for row in read_rows(log_file)}):
            return
        self._step.share_batch_norm()
        result = self._step.parallel.using(partial(self._estimator, self._step.module.model))
        if self._information:
            self._information.write(
                {"format_version": FORMAT_VERSION, "step": step, "epoch": self._clock.epoch} | result
            )
            log.info(
                f"Step {step}: I(Z;S) is {result['i_z_s']:.2f} nats, "
                f"and S leaves {result['unexplained_by_s']:.0%} of Z unexplained."
            )


class MetricsLog:
    """Appends rows to a file, and hands each to the trackers."""

    def __init__(self, path: Path, step: int, trackers: Sequence[Any]) -> None:
        """Drops the lines after `step`: a run that resumes there will take those steps again."""
        self._path, self._trackers = path, trackers
        kept = [row for row in read_rows(path) if row["step"] <= step]
        with atomic(self._path) as file:
            file.write_text("".join(map(json_line, kept)), encoding="utf-8")

    def write(self, row: Mapping[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json_line(row))
        numbers = {name: float(value) for name, value in row.items() if name != "step" and not isinstance(value, str)}
        for tracker in self._trackers:
            tracker.log(numbers, step=row["step"])


def json_line(row: Mapping[str, Any]) -> str:
    """A row as JSON, in which a number that is not finite becomes null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(finite) + "\n"


def _is_our_log(path: Path) -> bool:
    # A crash may have left the file empty, or cut its first line.
    start = b'{"format_version"'
    return not path.exists() or start.startswith(path.read_bytes()[: len(start)])


class TimeLeft:
    """Steps, validations and inputs that are yet to be cached each have their price, so a first epoch misleads less."""

    def __init__(self, inputs: Mapping[str, float]) -> None:
        """`inputs` has the number of distinct inputs that this process can meet, for each side that is cached."""
        self._unseen = dict(inputs)
        self._steps: deque[float] = deque(maxlen=_RECENT)
        self._new: dict[str, deque[tuple[int, float]]] = {side: deque(maxlen=_RECENT) for side in inputs}
        self.validation_seconds = 0.0

    def note(self, seconds: float, new: Mapping[str, tuple[int, float]], storing: Mapping[str, bool]) -> None:
        """Notes a step, with the number of new inputs on each side and the part of its time that they took."""
        self._steps.append(seconds - sum(spent for _, spent in new.values()))
        for side, (count, spent) in new.items():
            self._new[side].append((count, spent))
            self._unseen[side] = max(0, self._unseen[side] - count) if storing[side] else float("inf")

    def seconds(self, steps: int, validations: int) -> float:
        total = steps * mean(self._steps) + validations * self.validation_seconds
        for side, recent in self._new.items():
            if count := sum(count for count, _ in recent):
                spent = sum(spent for _, spent in recent)
                total += min(self._unseen[side], steps * count / len(recent)) * spent / count
        return total
