"""What every evaluation provides. To add one, subclass `Evaluation`, and add a line to `registry.EVALUATIONS`."""

from abc import ABC, abstractmethod
from typing import ClassVar

from vtssl.errors import InputError
from vtssl.evaluation.context import Context
from vtssl.registry import EVALUATIONS, resolve
from vtssl.storage.runs import Result


class Evaluation(ABC):
    """When it applies, its result, and how the terminal and the report show that."""

    title: ClassVar[str]
    metrics: ClassVar[dict[str, str]] = {}
    """The titles of the result's keys that are shown. `<key>_low`, `<key>_high` and `baseline_<key>` go with each."""
    baseline = "Baseline"
    counts = "{count:,} {split} {unit}."
    """The sentence below its table, which is filled from the result."""
    headlines: ClassVar[dict[str, str]] = {}
    """For the metrics that head the report: the words that follow the number."""
    folded: ClassVar[tuple[str, ...]] = ()
    """The metrics that the report puts under a fold. The terminal shows only those of them that are headlines."""
    details: ClassVar[tuple[str, ...]] = ()
    """The metrics that get the start's figure like the others, but are too many for a table of results."""
    needs_data = True
    scores_start = True
    """Whether the run's starting weights are scored too."""
    on_request = False
    """If true, only its own command or a sweep runs it, and `vtssl evaluate` leaves its result alone."""

    @abstractmethod
    def applies(self, context: Context) -> bool:
        """Whether this model and this data allow it."""

    @abstractmethod
    def run(self, context: Context) -> Result:
        """The flat dictionary that goes into eval/. Every process calls this, so that none waits and times out."""


def evaluation(name: str) -> Evaluation:
    return resolve(EVALUATIONS[name])()


def applicable(context: Context) -> list[str]:
    """The names of the evaluations that apply. If some of them need no data, the validation set may be gone."""
    without_data = [
        name for name in EVALUATIONS if not evaluation(name).needs_data and evaluation(name).applies(context)
    ]
    try:
        return [name for name in EVALUATIONS if context.held_out and evaluation(name).applies(context)]
    except InputError as error:
        if not without_data or context.run.split == "test":
            raise
        context.processes.warn(f"{error} Only what needs no data is scored.")
        return without_data
