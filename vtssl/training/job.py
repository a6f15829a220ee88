"""What the stages of a run share. To add a stage, subclass `BaseStage`, and add a line to `registry.STAGES`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vtssl.data.sampling.portions import portion
from vtssl.data.sampling.samplers import IndexSampler, Sampler
from vtssl.data.sources.marks import keys_of
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.evaluation.information import InformationEstimator
from vtssl.network.cached import CachedTower, frozen_parts
from vtssl.network.model import Model
from vtssl.network.teacher import teacher_parts
from vtssl.runtime.launch import Place
from vtssl.settings.config import Config
from vtssl.settings.costs import FEW_CAPTIONS
from vtssl.settings.plan import Plan, Stage
from vtssl.storage.runs import Launch, Run
from vtssl.training.budget import Budget
from vtssl.training.module import TrainingModule
from vtssl.training.own_code import OwnCode
from vtssl.training.parallel import Parallel, Sharded
from vtssl.training.progress import Progress
from vtssl.training.selection import Selection
from vtssl.training.writer import Writer

Kept = dict[str, Any]


@dataclass
class Job:
    run: Run
    launch: Launch
    place: Place
    own: OwnCode
    model: Model
    whole: Sampler
    whole_val: Sampler | None
    estimator: InformationEstimator | None
    checkpoint: Path | None
    """The one that the run resumes from."""
    trained_on: TrainedOn
    usual: Plan
    """What the run would do with no limit on its time."""
    plan: Plan
    budget: Budget
    teacher: Model | None = None
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        self.selection = Selection(self.model)
        self.has_kept_start, self.start_writer = self.checkpoint is not None, Writer()
        self.sampler, self.val = self.whole, self.whole_val
        """The parts of the data that the present stage uses."""

    def take_data(self, stage: Stage) -> None:
        whole, val, batch_size = self.whole, self.whole_val, stage.config.train.batch_size
        if isinstance(whole, IndexSampler):
            records = portion(whole.records, stage.images, stage.captions, self.plan.classifies)
            if wrong := set(self.launch.wrong_pairs):
                right = records.with_captions(np.array([key not in wrong for key in keys_of(records)]))
                records = right if len(right) >= batch_size else records
            is_whole = records is whole.records and batch_size == whole.batch_size
            self.sampler = whole if is_whole else whole.over(records, batch_size)
        self.val = val
        if isinstance(val, IndexSampler) and stage.val_images:
            records = portion(val.records, stage.val_images, FEW_CAPTIONS, self.plan.classifies)
            self.val = val.over(records, min(val.batch_size, len(records)))

    def val_identity(self) -> str:
        return self.val.records.identity() if self.val and self.val.records else ""

    def record(self) -> None:
        """Stores the plan as it is now. Every process must call it."""
        config = self.plan.config
        stages = [stage.stored(config) for stage in self.plan.stages]
        self.launch = replace(self.launch, steps=self.plan.steps, stages=stages)
        self.place.processes.on_main(lambda: self.run.record(config, self.launch))

    def note_training(self) -> TrainedOn:
        """Adds what the sampler has drawn from. A stream has read more each time."""
        self.trained_on |= self.sampler.trained_on()
        if self.val and self.val.records:
            self.trained_on |= TrainedOn(validated=self.val.records.digests)
        return self.trained_on

    def frozen_parts(
        self, config: Config, model: Model | None = None, folder: Path | None = None
    ) -> dict[str, CachedTower]:
        later = self.plan.config if self.usual.steps and not self.plan.config.augment.is_random else None
        where = folder or self.run.cache(config), self.launch.precision
        parts = frozen_parts(model or self.model, config, *where, None if folder else later)
        return parts | (teacher_parts(self.teacher, config, *where) if self.teacher else {})

    def parallel(self, module: TrainingModule, frozen: Mapping[str, CachedTower]) -> Parallel:
        """A group of one process is sharded too, so that a single GPU can test that."""
        if self.plan.config.train.sharded and torch.distributed.is_initialized():
            return Sharded(module, self.place.processes, frozen.values())
        return Parallel(module, self.place.processes)

    def pairs_at_once(self, config: Config) -> int:
        share = math.ceil(config.train.batch_size / self.place.processes.count)
        return min(share, config.train.micro_batch_size or share)


class BaseStage(ABC):
    """Every process builds it and runs it. Building may refuse, before it has written to the run."""

    def __init__(self, job: Job, index: int) -> None:
        self.job, self.index, self.stage = job, index, job.plan.stages[index]
        self.config, self.processes = self.stage.config, job.place.processes

    @abstractmethod
    def run(self) -> Kept:
        """Leaves the best weights so far in the job's model, and says how they were chosen, if they were."""
