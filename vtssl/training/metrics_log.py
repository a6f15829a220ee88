"""metrics.jsonl: a line for each step, once."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from vtssl.runs import Run, atomic, sync


class MetricsLog:
    def __init__(self, run: Run, step: int, trackers: Sequence[Any]) -> None:
        """Drops the lines after `step`: a run that resumes there will take those steps again."""
        self._path = run.metrics
        self._trackers = trackers
        kept = [row for row in run.read_metrics() if row["step"] <= step]
        with atomic(self._path) as partial:
            partial.write_text("".join(map(_line, kept)), encoding="utf-8")

    def write(self, row: Mapping[str, float]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        for tracker in self._trackers:
            tracker.log({name: float(value) for name, value in row.items() if name != "step"}, step=row["step"])

    def sync(self) -> None:
        sync(self._path)


def _line(row: Mapping[str, float | None]) -> str:
    """JSON has no NaN."""
    finite = {key: value if value is not None and math.isfinite(value) else None for key, value in row.items()}
    return json.dumps(finite) + "\n"
