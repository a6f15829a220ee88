"""An audit's page, and its table for the user to mark."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vtssl.auditing.findings import Entry, Findings
from vtssl.data.sources.marks import KEY, MARK, key_of
from vtssl.formats.csv_files import write_csv
from vtssl.reporting.pages import thumbnail, write_page
from vtssl.threads import in_threads

PAGE, TABLE = "audit.html", "pairs.csv"
_PAIRS_SHOWN, _OTHERS_SHOWN, _COPIES_OF_ONE = 100, 24, 6
_COLUMNS = "score row image caption better_caption labels likelier_label copy_of unlike_others split place"
_MOST_FIELDS = 200


def write_audit(folder: Path, findings: Findings, final: Path) -> None:
    """`final` is where the folder will be."""
    _write_table(folder / TABLE, findings)
    first: dict[int, Entry] = {}
    for entry in findings.entries:
        first.setdefault(entry.image, entry)
    pairs = [own for own in findings.worst(_PAIRS_SHOWN) if findings.pairs and own[0].caption]
    doubts = findings.doubtful_labels[:_OTHERS_SHOWN].tolist()
    copies = [rows[:_COPIES_OF_ONE].tolist() for rows in findings.copies[:_OTHERS_SHOWN]]
    strays = findings.outliers[:_OTHERS_SHOWN].tolist()
    shown = [*{*(own[0].image for own in pairs), *doubts, *strays, *(rows[0] for rows in copies)}]
    write_page(
        folder / PAGE,
        "audit.html.jinja",
        name=f"Audit of {Path(findings.records.source).name[:60]}",
        findings=findings,
        table=final / TABLE,
        has_splits=len({entry.split for entry in findings.entries}) > 1,
        pictures=dict(zip(shown, in_threads(thumbnail, map(findings.records.image, shown), ahead=8), strict=True)),
        pairs=pairs,
        doubts=[(first[row], findings.records.classes[findings.labels.likelier[row]]) for row in doubts],
        copies=[([first[n] for n in rows], len(every)) for rows, every in zip(copies, findings.copies, strict=False)],
        strays=[first[row] for row in strays],
    )


def _write_table(path: Path, findings: Findings) -> None:
    # The user's columns get a prefix, since they may have the names of ours.
    fields = list(dict.fromkeys(name for entry in findings.entries for name in entry.row.fields))[:_MOST_FIELDS]

    def rows() -> Iterator[dict[str, Any]]:
        for (entry, score, _), result in zip(findings.ranked, findings.results(), strict=True):
            own = {KEY: key_of(entry.row.record, entry.caption), "unlike_others": "yes" * result["unlike_others"]}
            yield result | own | {"score": round(score, 4)} | {f"your {n}": v for n, v in entry.row.fields.items()}

    write_csv(path, rows(), [MARK, *_COLUMNS.split(), KEY, *(f"your {name}" for name in fields)])
