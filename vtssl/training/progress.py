"""Where training stands, which the loop, the validator, the logger and the checkpointer all go by."""

import math
import time
from dataclasses import dataclass
from enum import Enum, auto


class Next(Enum):
    """What follows a step."""

    GO_ON = auto()
    FINISH = auto()
    PAUSE = auto()


@dataclass
class Progress:
    """What a checkpoint holds of it. Order, augmentation and dropout follow from the step, so they are not here."""

    step: int = 0
    bad_images: int = 0
    skipped_in_a_row: int = 0


@dataclass
class Clock:
    """Of one stage, which takes the run's steps from `first` to `steps`."""

    progress: Progress
    steps: int
    batch_size: int
    epoch_size: int
    first: int = 0
    epochs_before: float = 0
    deadline: float = math.inf
    """The `time.monotonic` after which a step is the last."""

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def epoch(self) -> float:
        return round(self.epochs_before + (self.step - self.first) * self.batch_size / self.epoch_size, 4)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def is_due(self, every: int | None) -> bool:
        """Whether this step is the first, the last, or the one that passes a multiple of `every` epochs."""
        epochs, into_epoch = divmod((self.step - self.first) * self.batch_size, self.epoch_size)
        return every is not None and (self.step == self.steps or (into_epoch < self.batch_size and epochs % every == 0))
