"""The stage `fit_heads`: linear heads in closed form, from one pass over the training pairs."""

import math
from collections.abc import Callable
from contextlib import closing
from functools import partial

from vtssl.console import log, track
from vtssl.errors import InputError
from vtssl.network.heads.canonical import Canonical, Directions, Moments
from vtssl.network.model import Model
from vtssl.network.towers.base import AT_ONCE
from vtssl.network.trainable import set_fitted_heads
from vtssl.runtime.distributed import Processes
from vtssl.tasks.base import task_of
from vtssl.training.job import BaseStage, Kept
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.recall import MOST_TO_FIT_BY, PairFeatures, Recall

# The first of each is used when there is no validation set, and wins a tie.
RIDGES = (1.0, 0.03, 0.1, 0.3, 3.0)
POWERS = (1.0, 0.5, 2.0)


class FitHeads(BaseStage):
    """Sets the text map and the heads. Validation chooses the ridge and the power."""

    def run(self) -> Kept:
        job, processes, val = self.job, self.processes, self.job.val and self.job.val.records
        model, frozen = job.model, job.frozen_parts(self.config)
        data = BatchPipeline(task_of(self.config), job.sampler, model, frozen, processes)
        at_once = min(job.pairs_at_once(self.config), AT_ONCE["image"])
        is_late = partial(job.budget.ends_a_pass, job.plan, self.index)
        canonical = Canonical(_moments(model, data, self.stage.steps, processes, at_once, is_late))
        features = Recall(model, val, frozen, processes, MOST_TO_FIT_BY).features() if val else None
        found, power, ridge = _best(canonical, model.head_settings.dim, features)
        set_fitted_heads(model, canonical, found, power)
        for weight in model.parameters():
            processes.copy_from_main(weight.data)  # A decomposition may round differently on another machine.
        job.note_training()
        if processes.is_main:
            log.info(f"Fitted the heads with a ridge of {ridge:g}, and correlations to the power of {power:g}.")
        return {}


def _best(canonical: Canonical, dim: int, features: PairFeatures | None) -> tuple[Directions, float, float]:
    if features is None:
        return canonical.directions(RIDGES[0], dim), POWERS[0], RIDGES[0]
    x, s = features.images.double(), features.texts.double() - canonical.s_mean

    def score(candidate: tuple[Directions, float, float]) -> float:
        found, power, _ = candidate
        weights = found.correlations[:, None] ** power
        return features.scored(x @ (weights * found.x).T, s @ (weights * found.s).T).score

    by_ridge = ((canonical.directions(ridge, dim), ridge) for ridge in RIDGES)
    return max(((found, power, ridge) for found, ridge in by_ridge for power in POWERS), key=score)


def _moments(
    model: Model, data: BatchPipeline, steps: int, processes: Processes, at_once: int, is_late: Callable[[], bool]
) -> Moments:
    images, texts = model.needed_image_tower(), model.needed_text_tower()
    moments = Moments(images.width, texts.width)
    with closing(data.batches(range(steps))) as batches:
        for batch, _ in track(batches, "Fitting the heads", steps, show=processes.is_main):
            count = math.ceil(len(batch.keys) / batch.pairs_per_x / at_once)
            for chunk in (batch.chunk(index, count) for index in range(count)):
                with model.inferring():
                    x, s = images.features(chunk.x), chunk.encode_signal(texts.features)
                moments.add(x.repeat_interleave(chunk.pairs_per_x, dim=0), s)
            if is_late():
                break
    if processes.count > 1:  # Not every device has float64.
        moments.combine(lambda sums: processes.sum(sums.to(model.device)).cpu())
    if not all(part.isfinite().all() for part in moments.read()):
        raise InputError("The towers give features that are not finite, so no heads can be fitted to them.")
    return moments
