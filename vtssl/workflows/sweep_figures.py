"""What a sweep has stored of its cells, and which of that still holds."""

from pathlib import Path
from typing import Any

from vtssl.evaluation.current import Sources
from vtssl.formats.files import read_versioned
from vtssl.reporting.sweep_report import write_sweep_report
from vtssl.settings.sweeps import DESCRIPTION

MEASURED = {"val": "measured.json", "test": "measured-test.json"}


def versions_of(folder: Path, split: str) -> list[dict[str, Any]]:
    """What has been measured of a cell, the latest first. Figures on earlier data stay, since that may come back."""
    stored = read_versioned(file) if (file := folder / MEASURED[split]).exists() else {}
    return [stored, *stored.pop("on_other_data", ())] if stored else []


def still_current(versions: list[dict[str, Any]], sources: Sources) -> list[dict[str, Any]]:
    """Figures on images that have changed since must not be averaged with new ones."""
    return [own for own in versions if not any(map(sources.have_changed, own.get("sources", ())))]


def sweep_report(results: Path) -> Path:
    """Writes the table and the page again, without the figures whose images have changed."""
    stored, sources = read_versioned(results / DESCRIPTION), Sources()
    above = results.resolve().parent
    out, split = (above, "test") if (above / DESCRIPTION).exists() else (results, "val")

    def is_current(row: dict[str, Any]) -> bool:
        versions = versions_of(out / row["folder"], split)
        figures = (own["figures"].get(str(row["epochs"]), {}) for own in still_current(versions, sources))
        return not versions or any((row["figures"] or {}).items() <= own.items() for own in figures)

    rows = [row if is_current(row) else row | {"figures": {}} for row in stored["rows"]]
    return write_sweep_report(results, stored["title"], rows)
