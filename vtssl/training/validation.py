"""A validation: the loss on held-out batches, and the recalls if the task has captions."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from vtssl.errors import Interrupted
from vtssl.training.pipeline import Batches, BatchPipeline
from vtssl.training.recall import Recall, Scores
from vtssl.training.step import Step
from vtssl.training.stopping import NoDataInTime


@dataclass
class Validation:
    """Its score is the mean recall if it goes `by_recall`, and otherwise the loss with its sign turned."""

    step: Step
    data: BatchPipeline
    recall: Recall | None
    by_recall: bool
    _batches: Batches | None = None

    def __call__(self, stop_requested: Callable[[], bool] = bool) -> Scores | None:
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
        found = self.recall(stopping)
        # A user's term may have a recall's name, and it had it first.
        return found and (found if self.by_recall else by_loss)._replace(metrics=found.metrics | losses)

    def close(self) -> None:
        """Ends the workers."""
        if self._batches:
            self._batches.close()
        self._batches = None

    def score(self) -> Scores:
        """The same score, with no more work than it needs."""
        self.step.share_batch_norm()
        found = (self.recall if self.recall and self.by_recall else self)()
        assert found is not None
        return found

    def mean_recall(self, scores: Scores) -> float:
        return scores.score if self.by_recall else scores.metrics["mean_recall"]

    def describe(self, scores: Scores) -> str:
        parts = [f"loss {scores.metrics['loss']:.3f}"] if "loss" in scores.metrics else []
        return "validation " + ", ".join(
            [*parts, f"mean recall {self.mean_recall(scores):.4f}"] if self.recall else parts
        )
