"""A validation: the loss on held-out batches, and the recalls if the task has captions."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import torch

from vtssl.training.pipeline import BatchPipeline
from vtssl.training.recall import Recall, Scores
from vtssl.training.step import Step


@dataclass
class Validation:
    """Its score is the mean recall if there is a `recall`, and otherwise the loss with its sign turned."""

    step: Step
    data: BatchPipeline
    recall: Recall | None

    def __call__(self, stop_requested: Callable[[], bool] = bool) -> Scores | None:
        """A signal gives it up, since a launcher leaves only seconds to save."""

        def stopping() -> bool:
            return bool(self.step.processes.sum(self.step.module.model.log_temperature.new_full((), stop_requested())))

        rows = self.data.sampler.batch_size
        count = math.ceil(self.data.sampler.epoch_size / rows)
        totals: Counter[str] = Counter()
        with closing(self.data.batches(range(count))) as batches:
            for batch, _ in batches:
                if stopping():
                    return None
                totals.update(self.step.measure(batch, rows))
        losses = {name: total / count for name, total in totals.items()}
        if self.recall is None:
            return Scores(-losses["loss"], torch.empty(0, dtype=torch.float64), losses)
        found = self.recall(stopping)
        # A user's term may have a recall's name, and it had it first.
        return found and found._replace(metrics=found.metrics | losses)

    def score(self) -> Scores:
        """The same score, with no more work than it needs."""
        self.step.share_batch_norm()
        found = (self.recall or self)()
        assert found is not None
        return found

    def describe(self, scores: Scores) -> str:
        parts = [f"loss {scores.metrics['loss']:.3f}"] if "loss" in scores.metrics else []
        return "validation " + ", ".join([*parts, f"mean recall {scores.score:.4f}"] if self.recall else parts)
