"""eval/queries.csv: each caption as a query, with the rank of its image."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vtssl.data.records import Records
from vtssl.evaluation.gallery import RetrievalSet
from vtssl.formats.csv_files import write_csv
from vtssl.formats.files import check_ours
from vtssl.storage.runs import QUERIES_MARK, QUERY_COLUMNS, Run


def write_queries(run: Run, records: Records, gallery: RetrievalSet, start: RetrievalSet | None) -> None:
    """The rows are in the order of the data. `start` is the same gallery under the starting weights."""
    check_ours(run.queries, QUERIES_MARK)
    names, owners = _other_columns(records), np.arange(len(records)).repeat(records.caption_counts()).tolist()
    ranks, first = gallery.ranks["text_to_image"] + 1, gallery.best_images()[gallery.pairs[:, 1]].tolist()
    before = (start.ranks["text_to_image"] + 1).tolist() if start else [None] * len(ranks)

    def rows() -> Iterator[dict[str, Any]]:
        for caption, row, rank, start_rank, image in zip(
            records.captions, owners, ranks.tolist(), before, first, strict=True
        ):
            found, fields = gallery.rows[image], records.fields(row)
            own = caption, records.names[row], rank, start_rank, records.names[found], first_caption(records, found)
            yield dict(zip(QUERY_COLUMNS, own, strict=True)) | {new: fields.get(name) for name, new in names.items()}

    write_csv(run.queries, rows(), [*QUERY_COLUMNS, *names.values()])


def first_caption(records: Records, row: int) -> str:
    """It is empty for an image whose captions are all with a later copy of it."""
    return next(iter(records[row].captions), "")


def _other_columns(records: Records) -> dict[str, str]:
    """Each column that holds more than the captions, with a name that is not one of the file's own."""
    is_more: dict[str, bool] = {}
    for row in range(len(records)):
        fields = records.fields(row)
        captions = {*records[row].captions, ""} if fields else set()
        for name, cell in fields.items():
            values = [cell] if isinstance(cell, str) else cell
            is_more[name] = is_more.get(name) or any(value.strip() not in captions for value in values)
    names: dict[str, str] = {}
    for name in filter(is_more.get, is_more):
        new = name
        while new in QUERY_COLUMNS or (new != name and new in is_more):
            new = f"data_{new}"
        names[name] = new
    return names
