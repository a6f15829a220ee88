"""What a setting declares about itself beside its type: its range, and when it may change."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from vtssl.errors import InputError, did_you_mean, unknown


class Section:
    """A group of settings, which answers a mistyped attribute with the nearest name."""

    if not TYPE_CHECKING:  # Or mypy would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            raise unknown("There is no setting", name, vars(self))


@dataclass(frozen=True)
class Rule:
    """The keyword arguments of `setting`."""

    within: tuple[float, float] | None = None
    at_least: float | None = None
    choices: Collection[Any] = ()
    """Taken from the type, where that is a Literal."""
    path: Literal["always", "if_exists", "never"] = "never"
    """Whether the value is a path, which a run stores as an absolute one."""
    resume: Literal["fixed", "free", "warns"] = "fixed"
    """A resumed run refuses a change to a fixed setting. One that warns changes the result only by rounding."""
    evaluation: Literal["fixed", "free", "source"] = "fixed"
    """Whether evaluation may change it. One that describes the source is also reset when other data is named."""
    common: bool = False
    """Whether the short --help shows it."""

    def check(self, key: str, value: Any) -> None:
        if value is None:
            return
        if self.choices and value not in self.choices:
            choices = list(map(str, self.choices))
            raise InputError(f"{key} is {value!r}, but must be {' or '.join(choices)}.{did_you_mean(value, choices)}")
        if limits := self.within or (self.at_least is not None and (self.at_least, math.inf)):
            low, high = limits
            if not (math.isfinite(value) and low <= value <= high):
                allowed = f"from {low} to {high}" if self.within else f"at least {low}"
                raise InputError(f"{key} is {value}, but must be {allowed}.")


def setting(default: Any, **rule: Any) -> Any:
    """A dataclass field with a `Rule`. A new one also needs a line in formats/upgrade.py."""
    return field(default=default, metadata={"rule": Rule(**rule)})
