"""Where training stands, which the loop, the validator, the logger and the checkpointer all go by."""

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
    stage: str = "train"


@dataclass(frozen=True)
class Clock:
    progress: Progress
    steps: int
    batch_size: int
    epoch_size: int

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def epoch(self) -> float:
        return round(self.step * self.batch_size / self.epoch_size, 4)

    def is_due(self, every: int | None) -> bool:
        """Whether this step is the first, the last, or the one that passes a multiple of `every` epochs."""
        epochs, into_epoch = divmod(self.step * self.batch_size, self.epoch_size)
        return every is not None and (self.step == self.steps or (into_epoch < self.batch_size and epochs % every == 0))
