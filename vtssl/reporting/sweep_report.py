"""A sweep's results.csv, plots and report.html."""

import base64
from collections.abc import Sequence
from pathlib import Path

from vtssl.formats.csv_files import BOM, write_csv
from vtssl.formats.files import atomic, check_ours, not_ours
from vtssl.reporting.pages import write_page
from vtssl.reporting.plots import sweep_plot
from vtssl.reporting.summary import SweepRow, failures, summarise, unchecked_note


def write_sweep_report(folder: Path, title: str, rows: Sequence[SweepRow]) -> Path:
    sections = []
    _write_csv(folder / "results.csv", rows)
    for number, summary in enumerate(summarise(rows), start=1):
        svg = sweep_plot(summary)
        if (plot := folder / "plots" / f"{number}.svg").exists() and not _is_our_plot(plot):
            raise not_ours(plot)
        with atomic(plot) as partial:
            partial.write_bytes(svg)
        sections.append((summary, base64.b64encode(svg).decode()))
    number = len(sections) + 1
    while _is_our_plot(stale := folder / "plots" / f"{number}.svg"):
        stale.unlink()
        number += 1
    return write_page(
        folder / "report.html",
        "sweep.html.jinja",
        name=title,
        sections=sections,
        failures=failures(rows),
        caution=unchecked_note(rows),
        cells=len({row["folder"] for row in rows}),
        unfinished=len({row["folder"] for row in rows if not row["figures"]}),
        in_steps=any(row["steps"] is not None for row in rows),
    )


def _is_our_plot(path: Path) -> bool:
    # The colour of the grid, which is the only mark that plots of every release have.
    return path.is_file() and b"stroke: #e4e7ec" in path.read_bytes()


def _write_csv(path: Path, rows: Sequence[SweepRow]) -> None:
    check_ours(path, f"{BOM}panel,variant,")
    varied, figures = (dict.fromkeys(key for row in rows for key in row[part]) for part in ("point", "measure"))
    columns = ["panel", "variant", *varied, "seed", "epochs", *figures, "failure", "folder"]
    cells = (
        {**row, **row["point"], **(row["figures"] or {}), "epochs": row["epochs"] if row["steps"] is None else None}
        for row in rows
    )
    write_csv(path, cells, columns)
