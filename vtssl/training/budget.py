"""The time of a command: what its plan is expected to take, and how `train.minutes` changes the plan as it goes."""

import math
import time
from dataclasses import dataclass

from vtssl.errors import InputError
from vtssl.runtime.distributed import Processes
from vtssl.settings.costs import Costs
from vtssl.settings.plan import Plan, Stage
from vtssl.settings.schedule import Schedule

# The rest is for errors of the estimate, and for the end of the process.
_PLANNED = 0.97
# A pass over the data stops early to leave up to so much of the time to the stages after it.
_AFTER_A_PASS = 0.2
_ON_TIME = 0.9
# So many seconds at the measured speed count towards the pace, so that a short stage does not decide it alone.
_TRUST = 10.0


@dataclass
class Budget:
    """Its answers are those of the main process, so every process must ask."""

    minutes: float | None
    started: float
    """By `time.monotonic`."""
    processes: Processes
    costs: Costs | None = None
    is_planning: bool = False
    """Whether this command made the plan. Only then may it change the stages that have not begun."""
    _expected: float = _TRUST
    _taken: float = _TRUST

    def spent(self) -> float:
        return self.processes.on_main(lambda: time.monotonic() - self.started)

    def check_start(self) -> None:
        if self.minutes and (spent := self.spent()) >= 60 * self.minutes:
            raise InputError(f"train.minutes is {self.minutes:g}, but starting alone took {duration(spent)}. Raise it.")

    def planned(self, plan: Plan, done: int, has_paid: bool = True) -> Plan:
        """`plan` with its first `done` stages, and then those that fit into the time that is left."""
        assert self.costs and self.minutes
        spent = self.spent()
        schedule = Schedule(self.costs, (_PLANNED * 60 * self.minutes - spent) / self._pace, plan.stages[:done])
        if not (stages := [*schedule.done, *schedule.stages(has_paid)]):
            least = (spent + schedule.least_seconds()) / _PLANNED / 60
            raise InputError(
                f"train.minutes is {self.minutes:g}, but on this machine the least that is of any use takes "
                f"{duration(60 * least)}. Pass --train.minutes {math.ceil(12 * least) / 10:g} or more."
            )
        return plan.with_stages(stages)

    def note(self, plan: Plan, index: int, seconds: float) -> None:
        """A whole stage has taken so long."""
        if self.costs:
            self._expected += self.costs.seconds(plan.stages[: index + 1], index)[0]
            self._taken += self.processes.on_main(lambda: seconds)

    def last_step_by(self, stage: Stage) -> float:
        """The time at which a stage must stop training, to validate and save before the end."""
        if not (self.minutes and self.costs):
            return math.inf
        return self.started + 60 * self.minutes - self.costs.closing(stage) * self._pace

    def ends_a_pass(self, plan: Plan, index: int) -> bool:
        """Whether a stage must stop encoding, to leave time for its fit and for some of what follows."""
        if not (self.minutes and self.costs):
            return False
        fit, *later = self.costs.seconds([*plan.stages[: index + 1], *plan.stages[index:]], index + 1)
        return self.spent() > 60 * self.minutes - fit - min(sum(later), _AFTER_A_PASS * 60 * self.minutes)

    def why_early(self, reason: str) -> str | None:
        if not self.minutes or (spent := self.spent()) >= _ON_TIME * 60 * self.minutes:
            return None
        return f"The run has taken {duration(spent)} of its {duration(60 * self.minutes)}, since {reason}."

    def describe(self, plan: Plan, step: int, done: int) -> list[str]:
        """A line for each stage from `done` on, and one with the whole command's time, memory and disk."""
        assert self.costs
        before, rest = list(plan.stages[:done]), list(plan.stages[done:])
        if taken := step - plan.steps_before(done):
            before.append(rest[0]._replace(steps=taken))
            rest[0] = rest[0]._replace(steps=rest[0].steps - taken)
        seconds = [own * self._pace for own in self.costs.seconds(before + rest, len(before))]
        stages = enumerate(zip(rest, seconds, strict=True), done + 1)
        lines = [f"  {number}. {_described(stage, plan)}: {duration(own)}" for number, (stage, own) in stages]
        memory, disk = self.costs.memory(plan.stages), self.costs.disk(plan.stages)
        totals = f"{duration(self.spent() + sum(seconds))}, {_size(memory)} of memory and {_size(disk)} of disk"
        return ["The plan:", *lines, f"Expected in all: {totals}."]

    @property
    def _pace(self) -> float:
        return self._taken / self._expected


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.1f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} hours"


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 0.999e9 else f"{count / 1e6:.3g} MB"


def _described(stage: Stage, plan: Plan) -> str:
    config, data = stage.config, plan.data
    images = stage.images or data.examples
    parts = [f"{images:,}{f' of the {data.examples:,}' * bool(stage.images)} {data.unit}"]
    parts += [f"at {config.data.image_size} pixels"] * ("image" in config.towers)
    parts += [f"with {stage.captions} captions of each"] * bool(stage.captions)
    used = " ".join(parts) + (f", validated on {stage.val_images:,}" if stage.val_images else "")
    if stage.name == "fit_student":
        return f"Fit the heads to the teacher's embeddings of {used}"
    if not stage.trains:
        return f"Fit the {stage.name.removeprefix('fit_').replace('_', ' ')} to {used}"
    what = "the whole towers" if config.has_captions else "the whole model"
    if "image" in config.towers and stage.blocks < math.inf:
        what = f"the last {stage.blocks} blocks" if stage.blocks else "the heads"
    if config.keeps_teachers_images and not config.text.frozen:
        what = "the text tower"
    epochs = stage.steps * config.train.batch_size / images
    return f"Train {what} for {stage.steps:,} steps ({epochs:.2g} epochs) on {used}"
