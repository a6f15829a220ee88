"""Before training, an audit of a sample of the pairs. If many look wrong, validation may choose to do without them."""

import math
import shlex
from dataclasses import replace

import numpy as np
import torch

from vtssl.auditing.pairs import judge_pairs
from vtssl.auditing.samples import unit
from vtssl.auditing.spaces import Pairs, Spaces
from vtssl.console import log
from vtssl.data.records import Records
from vtssl.data.sampling.portions import portion
from vtssl.data.sources.marks import keys_of
from vtssl.settings.config import Config
from vtssl.training.job import Job
from vtssl.training.recall import MOST_TO_FIT_BY, PairFeatures, Recall

# With fewer, the share would be too uncertain to act on.
_FEWEST_IMAGES, _SAMPLE = 200, 500
_MOST_TO_JUDGE = 100_000
# Of 500 pairs, it takes about an eighth for so many to be certain.
_MANY = 0.07
_DRAWN_FOR_ONE_JUDGED = 5


def check_pairs(job: Job) -> None:
    """Every process calls it before the first stage. The job's launch then has the pairs to train without."""
    if job.checkpoint or not job.sampler.records:
        return
    # They are found again, so that the cache fills in the same batches as it would have without a stop.
    job.launch = replace(job.launch, wrong_pairs=[])
    job.take_data(max(job.plan.stages, key=lambda stage: stage.images or math.inf))
    if unseen := _worth_checking(job, job.sampler.records):
        job.record()  # The cache goes into the run.
        job.launch = replace(job.launch, wrong_pairs=_to_leave_out(job, job.plan.stages[0].config, unseen))


def _worth_checking(job: Job, records: Records) -> Records | None:
    """The records that the model can judge, unless that would take longer than training."""
    plan, config = job.plan, job.plan.config
    if plan.classifies or config.teacher:
        return None
    if not (config.task.has_retrieval and all(own.pretrained for own in config.towers.values())):
        return None
    unseen = records.select(~job.trained_on.has(records))
    drawn = sum(stage.steps * stage.config.train.batch_size for stage in plan.stages)
    if config.train.minutes and config.augment.is_random:  # No stage could use the features again.
        unseen = portion(unseen, drawn // _DRAWN_FOR_ONE_JUDGED)
    return unseen if len(unseen) >= _FEWEST_IMAGES and drawn >= min(len(unseen), _SAMPLE) else None


def _to_leave_out(job: Job, config: Config, records: Records) -> list[str]:
    processes, val = job.place.processes, job.val and job.val.records
    # Without augmentation, training needs these very features from the cache, so most of the work is not extra.
    frozen = {} if job.plan.config.augment.is_random else job.frozen_parts(config)

    def embedded(own: Records, most: int, title: str) -> PairFeatures:
        if processes.is_main:
            log.info(f"{title} {min(len(own), most):,} images.")
        found = Recall(job.model, own, frozen, processes, most).embedded()
        return found._replace(images=found.images.nan_to_num(0, 0, 0), texts=found.texts.nan_to_num(0, 0, 0))

    found = embedded(records, _SAMPLE, "Checking the captions of")
    are_many = processes.on_main(lambda: _are_many_wrong(found, job, config))
    if not (are_many and config.train.drop_wrong_pairs and val and len(records) <= _MOST_TO_JUDGE):
        return []
    every = embedded(records, len(records), "Judging the captions of all") if len(records) > _SAMPLE else found
    held_out = embedded(val, MOST_TO_FIT_BY, "Choosing whether to keep them, by")
    is_wrong = processes.on_main(lambda: judge_pairs(_as_pairs(every), suggest=False).wrong > 0.5)
    return processes.on_main(lambda: chosen_to_leave_out(every, is_wrong, held_out, config))


def _are_many_wrong(features: PairFeatures, job: Job, config: Config) -> bool:
    if len(features.images) < _FEWEST_IMAGES:
        return False
    found = judge_pairs(_as_pairs(features), suggest=False)
    are_many = found.is_sharp and found.least_share >= _MANY
    # A model that was aligned beforehand should not be blind, so then all the captions may be on the wrong row.
    if are_many or (found.is_blind and job.model.origin):
        audit = shlex.join(["vtssl", "audit", config.init or str(job.run.path), *config.data.flags()])
        log.warning(
            f"Many pairs look wrong: about {found.share:.0%} of the training captions fit their image no better than "
            f"a random one, as far as the starting model can tell. To see which: {audit}"
        )
    return are_many


def chosen_to_leave_out(train: PairFeatures, is_wrong: np.ndarray, val: PairFeatures, config: Config) -> list[str]:
    """The keys of the pairs that look wrong, unless heads that are fitted without them validate clearly worse.

    Heads in closed form suffer less from wrong pairs than training does, so a tie goes to leaving them out.
    """
    pairs, held_out = _as_pairs(train), _as_pairs(val)
    images, texts = np.concatenate([pairs.images, held_out.images]), np.concatenate([pairs.texts, held_out.texts])
    spaces = Spaces(pairs._replace(images=images, texts=texts))

    def validated(keep: np.ndarray) -> torch.Tensor:
        space = spaces.fitted_to(np.flatnonzero(keep))
        x, s = (
            space.images(np.arange(len(pairs.images), len(images))),
            space.texts(np.arange(len(pairs.texts), len(texts))),
        )
        return val.scored(torch.from_numpy(x), torch.from_numpy(s)).by_group

    gains = validated(~is_wrong) - validated(np.ones_like(is_wrong))
    # One-sided at 5%.
    is_worse = len(gains) < 2 or gains.mean() < -1.645 * gains.std() / math.sqrt(len(gains))
    if is_worse or len(np.unique(pairs.image_of[~is_wrong])) < config.train.batch_size:
        log.info("Validation does not favour leaving those pairs out, so all of them train.")
        return []
    log.warning(
        f"{is_wrong.sum():,} of the {len(is_wrong):,} training pairs are left out, as more likely wrong than right. "
        "To train on all, pass --train.drop_wrong_pairs false."
    )
    return sorted({key for key, wrong in zip(keys_of(train.records), is_wrong, strict=True) if wrong})


def _as_pairs(features: PairFeatures) -> Pairs:
    image_of, text_of = features.pairs.numpy().T
    return Pairs(
        unit(features.images.numpy()), unit(features.texts.numpy()), image_of, text_of, features.groups.numpy()
    )
