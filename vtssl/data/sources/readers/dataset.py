"""A data set in memory: a sequence of mappings, such as a list of dictionaries or a Hugging Face Dataset."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vtssl.console import is_main_process, track
from vtssl.data.sources.listing import Request, SplitReaders, check_rows
from vtssl.data.sources.readers.cells import plain_value
from vtssl.data.sources.readers.column_names import split_position
from vtssl.data.sources.readers.columns import Line
from vtssl.data.sources.readers.manifest import Manifest, entry_lines
from vtssl.errors import InputError


def read(rows: Any, name: str, data: Request) -> SplitReaders:
    """`name` is the argument that gave `rows`. Relative paths start from the working directory, or data.images."""
    if isinstance(rows, str | os.PathLike | Mapping) or not hasattr(rows, "__len__") or hasattr(rows, "iloc"):
        raise InputError(
            f"{name} is a {type(rows).__name__}, but must be a sequence of rows, such as "
            '[{"image": "a.jpg", "caption": "a dog"}]. For a DatasetDict pass one split, for a DataFrame '
            'to_dict("records"), and for files set data.train.'
        )
    check_rows(name, len(rows))

    def may_have_split_column() -> bool:
        # Not every row of a data set that computes its rows, which would double the time that they take.
        known = rows if isinstance(rows, list | tuple) else [rows[0]] if len(rows) else []
        keys = {str(key) for row in known if isinstance(row, Mapping) for key in row}
        return split_position(list(keys), data) is not None

    def lines() -> Iterator[Line]:
        return entry_lines(_entries(rows, name), Path(name), data)

    return Manifest(Path(name), lines, may_have_split_column, holds_images=True).splits(data)


def _entries(rows: Any, name: str) -> Iterator[tuple[str, Any]]:
    features = dict(rows.features) if hasattr(rows, "cast_column") else {}
    for column, feature in features.items():
        # A Hugging Face Dataset then hands over each image's own bytes, which saves decoding and encoding it.
        # One with a transform of its own must decode, since the transform expects PIL images.
        if type(feature).__name__ == "Image" and getattr(rows, "format", {}).get("type") != "custom":
            rows = rows.cast_column(column, type(feature)(decode=False))
    classes = {column: getattr(getattr(own, "feature", own), "names", None) for column, own in features.items()}
    for index in track(range(len(rows)), f"Reading {name}", len(rows), show=is_main_process()):
        if isinstance(row := rows[index], Mapping):
            try:
                row = {str(column): plain_value(value, classes.get(column)) for column, value in row.items()}
            except TypeError as error:
                raise InputError(f"{name}, row {index}: {error}.") from None
        yield f"row {index}", row
