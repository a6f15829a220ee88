"""How long the rest of a run will take. The first epoch, which fills the caches, says little about the others."""

from collections import deque
from collections.abc import Mapping
from statistics import mean

_RECENT = 20


class TimeLeft:
    """Counts the steps, the validations, and the inputs that frozen towers have yet to see, each at its own price."""

    def __init__(self, inputs: Mapping[str, float]) -> None:
        """`inputs` has the number of distinct inputs that this process can meet, for each side that is cached."""
        self._unseen = dict(inputs)
        self._steps: deque[float] = deque(maxlen=_RECENT)
        self._new: dict[str, deque[tuple[int, float]]] = {side: deque(maxlen=_RECENT) for side in inputs}
        self.validation_seconds = 0.0

    def note(self, seconds: float, new: Mapping[str, tuple[int, float]], storing: Mapping[str, bool]) -> None:
        """Notes a step, with the number of new inputs on each side and the part of its time that they took."""
        self._steps.append(seconds - sum(spent for _, spent in new.values()))
        for side, (count, spent) in new.items():
            self._new[side].append((count, spent))
            self._unseen[side] = max(0, self._unseen[side] - count) if storing[side] else float("inf")

    def seconds(self, steps: int, validations: int) -> float:
        total = steps * mean(self._steps) + validations * self.validation_seconds
        for side, recent in self._new.items():
            if count := sum(count for count, _ in recent):
                spent = sum(spent for _, spent in recent)
                total += min(self._unseen[side], steps * count / len(recent)) * spent / count
        return total
