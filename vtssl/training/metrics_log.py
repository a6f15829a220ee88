"""A log such as metrics.jsonl, in which no step appears twice."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vtssl.formats.files import atomic, read_rows, sync


class MetricsLog:
    """Appends rows to a file, and hands each to the trackers."""

    def __init__(self, path: Path, step: int, trackers: Sequence[Any]) -> None:
        """Drops the lines after `step`: a run that resumes there will take those steps again."""
        self._path, self._trackers = path, trackers
        kept = [row for row in read_rows(path) if row["step"] <= step]
        with atomic(self._path) as partial:
            partial.write_text("".join(map(json_line, kept)), encoding="utf-8")

    def write(self, row: Mapping[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json_line(row))
        numbers = {name: float(value) for name, value in row.items() if name != "step" and not isinstance(value, str)}
        for tracker in self._trackers:
            tracker.log(numbers, step=row["step"])

    def sync(self) -> None:
        sync(self._path)


def json_line(row: Mapping[str, Any]) -> str:
    """A row as JSON, in which a number that is not finite becomes null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(finite) + "\n"
