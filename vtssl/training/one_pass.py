"""The pass of the training images and captions through the frozen towers, which fills the caches of later stages."""

import math

from vtssl.console import Bar, log
from vtssl.data.sampling.portions import portion
from vtssl.network.towers.base import AT_ONCE
from vtssl.training.job import Job
from vtssl.training.recall import Recall

# The clock is read after each part.
_PARTS = 32


def one_pass(job: Job, index: int) -> Recall:
    """Returns what reads the features of a stage's training set. If time runs short, that becomes what is encoded."""
    stage, processes, records = job.plan.stages[index], job.place.processes, job.sampler.records
    assert records is not None
    frozen = job.frozen_parts(stage.config)
    size = AT_ONCE["image"] * math.ceil(len(records) / _PARTS / AT_ONCE["image"])
    with Bar("Encoding the training set", len(records), show=processes.is_main) as bar:
        for start in range(0, len(records), size) if stage.config.data.cache_gigabytes else ():
            if start >= stage.config.train.batch_size and job.budget.ends_a_pass(job.plan, index):
                log.info(f"The machine is slower than it was measured to be, so only {start:,} images are used.")
                job.plan = job.plan.with_stages([*job.plan.stages[:index], stage._replace(images=start)])
                job.take_data(job.plan.stages[index])
                break
            part = portion(records, start + size, by_class=job.plan.classifies, after=start)
            Recall(job.model, part, frozen, processes, len(part)).features()
            bar.advance(len(part))
    assert job.sampler.records is not None
    return Recall(job.model, job.sampler.records, frozen, processes, len(records))
