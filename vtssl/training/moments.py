"""The pass over the training data that gathers the sums for a closed-form fit."""

import math
from collections.abc import Callable, Collection
from contextlib import closing

from vtssl.console import track
from vtssl.network.heads.canonical import Moments
from vtssl.network.towers.base import AT_ONCE
from vtssl.tasks.batch import Batch
from vtssl.training.job import BaseStage
from vtssl.training.pipeline import BatchPipeline


def gather_moments(
    work: BaseStage, data: BatchPipeline, title: str, moments: Collection[Moments], add: Callable[[Batch], None]
) -> bool:
    """`add` puts a chunk into the `moments`, which end as those of all processes. Returns whether they are finite."""
    job, steps, processes = work.job, work.stage.steps, work.processes
    at_once = min(job.pairs_at_once(work.config), AT_ONCE["image"])
    with closing(data.batches(range(steps))) as batches:
        for batch, _ in track(batches, title, steps, show=processes.is_main):
            count = math.ceil(len(batch.keys) / batch.pairs_per_x / at_once)
            for index in range(count):
                add(batch.chunk(index, count))
            if job.budget.ends_a_pass(job.plan, work.index):
                break
    if processes.count > 1:
        for own in moments:  # Not every device has float64.
            own.combine(lambda sums: processes.sum(sums.to(job.model.device)).cpu())
    return all(part.isfinite().all() for own in moments for part in own.read())
