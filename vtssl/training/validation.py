"""Validation during training: the loss on held-out batches, the recalls if the task has captions, and when."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vtssl.console import log
from vtssl.errors import Interrupted
from vtssl.settings.sections import Train
from vtssl.training.pipeline import Batches, BatchPipeline
from vtssl.training.progress import Clock, Next
from vtssl.training.recall import Recall, Scores
from vtssl.training.selection import Selection
from vtssl.training.step import Step
from vtssl.training.stopping import NoDataInTime


@dataclass
class Validation:
    """Its score is that of `recall` if it goes `by_recall`, and otherwise the loss with its sign turned."""

    step: Step
    data: BatchPipeline
    recall: Recall | None
    by_recall: bool
    settles: bool = False
    """Whether `recall` sets what training does not: the sigmoid's bias under another loss, or the classifier."""
    _batches: Batches | None = None

    def __call__(self, stop_requested: Callable[[], bool] = bool, is_trained: bool = True) -> Scores | None:
        """A signal gives it up, since a launcher leaves only seconds to save."""

        def stopping() -> bool:
            return bool(self.step.processes.sum(self.step.module.model.log_temperature.new_full((), stop_requested())))

        rows = self.data.sampler.batch_size
        count = math.ceil(self.data.sampler.epoch_size / rows)
        totals: Counter[str] = Counter()
        # The same batches come round each time, so that the workers last from one validation to the next.
        self._batches = self._batches or self.data.batches(range(count), repeat=True)
        try:
            for batch, _ in itertools.islice(self._batches, count):
                if stopping():
                    self.close()
                    return None
                totals.update(self.step.measure(batch, rows))
        except NoDataInTime:
            if self.step.processes.count > 1:  # The others are elsewhere, so no collective may follow.
                raise Interrupted("Stopped while waiting for data. Repeat the command to resume.") from None
            self.close()
            return None
        losses = {name: total / count for name, total in totals.items()}
        by_loss = Scores(-losses["loss"], torch.empty(0, dtype=torch.float64), losses)
        if self.recall is None:
            return by_loss
        found = self._recalled(self.recall, stopping, is_trained)
        # A user's term may have a recall's name, and it had it first.
        return found and (found if self.by_recall else by_loss)._replace(metrics=found.metrics | losses)

    def close(self) -> None:
        """Ends the workers."""
        if self._batches:
            self._batches.close()
        self._batches = None

    def score(self, is_trained: bool = True) -> Scores:
        """The same score, with no more work than it needs. Weights that `is_trained` are new to validation."""
        self.step.share_batch_norm()
        scorer = partial(self._recalled, self.recall) if self.recall and self.by_recall else self
        found = scorer(bool, is_trained)
        assert found is not None
        return found

    def _recalled(self, recall: Recall, stopping: Callable[[], bool], is_trained: bool) -> Scores | None:
        return self.step.parallel.using(partial(recall, stopping, is_trained and self.settles))


class Validator:
    """Validates when that is due, and tells the `selection`, which may end the run. Every process must call it."""

    def __init__(self, validation: Validation | None, selection: Selection, clock: Clock, settings: Train) -> None:
        self._validation, self._selection, self._clock, self._every = (
            validation,
            selection,
            clock,
            settings.validate_every,
        )
        self.pipelines = [validation.data] if validation else []
        self.status, self.seconds = "", 0.0
        """The latest validation's words for the progress bar, and its time apart from filling caches."""
        self.found_best = False
        """Whether the weights of this step are the ones to keep so far."""

    def resume(self, chosen: dict[str, Any]) -> bool:
        """Whether the weights that the run had `chosen`, or better ones, can still be chosen."""
        if not self._validation:
            return "start" not in chosen
        return self._selection.resume(self._clock.step, chosen, self._validation.score)

    def score_earlier(self, score_start: Callable[[], Scores] | None) -> None:
        """Scores the start, or the candidates so far if the validation set has changed."""
        clock, selection, validation = self._clock, self._selection, self._validation
        if validation and selection.keeps_best and clock.steps and not (clock.step or selection.start):
            selection.begin(self._announced(validation, validation.score(is_trained=False)))
        if validation:
            selection.rescore(partial(validation.score, is_trained=False), score_start)

    def begin(self) -> Next:
        """Makes up for a validation that a signal cut off."""
        clock, selection = self._clock, self._selection
        if self._validation and selection.is_owed:
            self._validate(self._validation, bool)
        return Next.GO_ON if clock.step < clock.steps and not selection.is_out_of_patience else Next.FINISH

    def after_step(self, then: Next, stop_requested: Callable[[], bool]) -> tuple[dict[str, float], Next]:
        """Returns its part of the step's row, and what follows now."""
        self.found_best, selection = False, self._selection
        if not (self._validation and self._clock.is_due(self._every)):
            return {}, then
        selection.is_owed = selection.steers  # Until it has been made.
        row = {} if then is Next.PAUSE else self._validate(self._validation, stop_requested)
        return row, Next.PAUSE if selection.is_owed else Next.FINISH if selection.is_out_of_patience else then

    def choose(self) -> dict[str, Any]:
        kept = self._selection.choose(self._clock.step, self._validation.score) if self._validation else {}
        return kept | ({"train_images": self._clock.epoch_size} if "start" in kept else {})

    def close(self) -> None:
        if self._validation:
            self._validation.close()

    def _validate(self, validation: Validation, stop_requested: Callable[[], bool]) -> dict[str, float]:
        def seconds() -> float:
            return time.perf_counter() - sum(tower.seconds for tower in validation.data.frozen.values())

        started = seconds()
        if (scores := validation(stop_requested)) is None:
            return {}
        self.seconds = seconds() - started
        self.found_best = self._selection.note(self._clock.step, self._announced(validation, scores))
        return {f"val_{name}": value for name, value in scores.metrics.items()}

    def _announced(self, validation: Validation, scores: Scores) -> Scores:
        parts = [f"loss {scores.metrics['loss']:.3f}"] if "loss" in scores.metrics else []
        if validation.recall:
            metric = validation.recall.metric
            score = scores.score if validation.by_recall else scores.metrics[metric]
            self.status = f"  {metric.replace('_', ' ')} {score:.3f}"
            parts.append(f"{metric.replace('_', ' ')} {score:.4f}")
        if validation.step.processes.is_main:
            log.info(f"Step {self._clock.step} of {self._clock.steps}: validation {', '.join(parts)}")
        return scores
