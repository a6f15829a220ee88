"""What the stages of a run share. To add a stage, subclass `BaseStage`, and add a line to `registry.STAGES`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from vtssl.data.sampling.samplers import Sampler
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.evaluation.information import InformationEstimator
from vtssl.network.cached import CachedTower, frozen_parts
from vtssl.network.model import Model
from vtssl.runtime.launch import Place
from vtssl.settings.config import Config
from vtssl.settings.plan import Stage
from vtssl.storage.runs import Launch, Run
from vtssl.training.own_code import OwnCode


@dataclass
class Job:
    run: Run
    launch: Launch
    place: Place
    own: OwnCode
    model: Model
    sampler: Sampler
    val: Sampler | None
    estimator: InformationEstimator | None
    checkpoint: Path | None
    """The one that the run resumes from."""
    trained_on: TrainedOn

    def note_training(self) -> TrainedOn:
        """Adds what the sampler has drawn from. A stream has read more each time."""
        self.trained_on |= self.sampler.trained_on()
        if self.val and self.val.records:
            self.trained_on |= TrainedOn(validated=self.val.records.digests)
        return self.trained_on

    def frozen_parts(self, config: Config) -> dict[str, CachedTower]:
        return frozen_parts(self.model, config, self.run.cache(config), self.launch.precision)

    def pairs_at_once(self, config: Config) -> int:
        share = math.ceil(config.train.batch_size / self.place.processes.count)
        return min(share, config.train.micro_batch_size or share)


class BaseStage(ABC):
    """Every process builds it and runs it. Building may refuse, and writes nothing to the run."""

    def __init__(self, job: Job, stage: Stage) -> None:
        self.job, self.stage, self.config, self.processes = job, stage, stage.config, job.place.processes

    @abstractmethod
    def run(self) -> None:
        """Leaves its result in the job's model."""
