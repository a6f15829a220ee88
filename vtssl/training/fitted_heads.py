"""The stage `fit_heads`: linear heads in closed form, from one pass over the training pairs."""

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.network.heads.canonical import Canonical, Directions, Moments
from vtssl.network.trainable import set_fitted_heads
from vtssl.tasks.base import task_of
from vtssl.tasks.batch import Batch
from vtssl.training.job import BaseStage, Kept
from vtssl.training.moments import gather_moments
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
        canonical = Canonical(self._moments(data))
        features = Recall(model, val, frozen, processes, MOST_TO_FIT_BY).features() if val else None
        found, power, ridge = _best(canonical, model.head_settings.dim, features)
        set_fitted_heads(model, canonical, found, power)
        for weight in model.parameters():
            processes.copy_from_main(weight.data)  # A decomposition may round differently on another machine.
        job.note_training()
        if processes.is_main:
            log.info(f"Fitted the heads with a ridge of {ridge:g}, and correlations to the power of {power:g}.")
        return {}

    def _moments(self, data: BatchPipeline) -> Moments:
        model = self.job.model
        images, texts = model.needed_image_tower(), model.needed_text_tower()
        moments = Moments(images.width, texts.width)

        def add(chunk: Batch) -> None:
            with model.inferring():
                x, s = images.features(chunk.x), chunk.encode_signal(texts.features)
            moments.add(x.repeat_interleave(chunk.pairs_per_x, dim=0), s)

        if not gather_moments(self, data, "Fitting the heads", [moments], add):
            raise InputError("The towers give features that are not finite, so no heads can be fitted to them.")
        return moments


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
