"""The stage `fit_student`, which regresses the teacher's embeddings on the student's features, and the two's scores."""

from itertools import product

import torch
from torch import Tensor

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.network.heads.canonical import Moments
from vtssl.network.teacher import TARGETS
from vtssl.network.trainable import set_head
from vtssl.tasks.base import task_of
from vtssl.tasks.batch import Batch
from vtssl.training.job import BaseStage, Job, Kept
from vtssl.training.moments import gather_moments
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.recall import MOST_TO_FIT_BY, Recall
from vtssl.training.start import recall_of
from vtssl.training.verdict import beside_teacher

# As multiples of the features' mean variance. The first is used when there is no validation set.
RIDGES = (0.1, 0.01, 1.0)


class FitStudent(BaseStage):
    def run(self) -> Kept:
        job, model, val = self.job, self.job.model, self.job.val and self.job.val.records
        frozen = job.frozen_parts(self.config)
        moments = self._moments(BatchPipeline(task_of(self.config), job.sampler, model, frozen, self.processes))
        features = Recall(model, val, frozen, self.processes, MOST_TO_FIT_BY).features() if val else None

        def tried(ridges: tuple[float, ...]) -> float:
            for (side, own), ridge in zip(moments.items(), ridges, strict=True):
                set_head(model, side, *_regression(own, ridge))
            if features is None:
                return 0.0
            return features.scored(model.project(features.images, "image"), model.project(features.texts, "text")).score

        tried(max(product(RIDGES, repeat=len(moments)), key=tried))
        for weight in model.parameters():
            self.processes.copy_from_main(weight.data)  # A decomposition may round differently on another machine.
        job.note_training()
        return {}

    def _moments(self, data: BatchPipeline) -> dict[str, Moments]:
        job, model = self.job, self.job.model
        sides = ["text"] if self.config.keeps_teachers_images else ["image", "text"]
        moments = {side: Moments(model.tower(side).width, model.head_settings.dim) for side in sides}

        def add(chunk: Batch) -> None:
            for side, own in moments.items():
                with model.inferring(job.launch.precision):
                    encode = model.tower(side).features
                    z = encode(chunk.x) if side == "image" else chunk.encode_signal(encode)
                own.add(z.float(), chunk.targets[TARGETS[side]])

        if not gather_moments(self, data, "Fitting the heads to the teacher", moments.values(), add):
            raise InputError("The teacher or the towers give features that are not finite.")
        return moments


def _regression(moments: Moments, ridge: float) -> tuple[Tensor, Tensor]:
    z_mean, target_mean, zz, zt, _ = moments.read()
    weight = torch.linalg.solve(zz + ridge * zz.diagonal().mean().clamp(min=1e-12) * torch.eye(len(zz)), zt).T
    return weight, target_mean - weight @ z_mean


def compare_with_teacher(job: Job) -> Kept:
    """Says how much of its teacher's recall the finished student has. Every process must call it."""
    if not (job.teacher and job.val and job.val.records):
        return {}
    frozen = job.frozen_parts(config := job.plan.config)
    theirs = recall_of(job, config, job.teacher, frozen={side: frozen[name] for side, name in TARGETS.items()})()
    own = recall_of(job, config, frozen=frozen)()
    assert theirs and own
    words = beside_teacher(recalls := {"teacher": theirs.score, "student": own.score})
    if theirs.score - own.score > 0.01:
        job.place.processes.warn(f"{words} More images and texts, even unpaired ones in data.unpaired, narrow the gap.")
    elif job.place.processes.is_main:
        log.info(words)
    return recalls
