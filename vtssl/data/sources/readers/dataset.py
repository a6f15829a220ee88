"""A data set in memory: a sequence of mappings, such as a list of dictionaries or a Hugging Face Dataset."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vtssl.console import is_main_process, track
from vtssl.data.sources.listing import Listing, Request
from vtssl.data.sources.readers.json_files import entry_rows
from vtssl.data.sources.scratch import ImageStore
from vtssl.errors import InputError


def read(rows: Any, name: str, data: Request) -> Listing:
    """`name` is the argument that gave `rows`. Relative paths start from the working directory, or data.images."""
    if isinstance(rows, str | os.PathLike | Mapping) or not hasattr(rows, "__len__") or hasattr(rows, "iloc"):
        raise InputError(
            f"{name} is a {type(rows).__name__}, but must be a sequence of rows, such as "
            '[{"image": "a.jpg", "caption": "a dog"}]. For a DatasetDict pass one split, for a DataFrame '
            'to_dict("records"), and for files set data.train.'
        )
    return Listing(name, entry_rows(_entries(rows, name), Path(name), data, ImageStore(name)))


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
            row = {str(column): _cell(value, classes.get(column)) for column, value in row.items()}
        yield f"row {index}", row


def _cell(value: Any, classes: list[str] | None) -> Any:
    """A value as a manifest would hold it. `classes` are the names of a ClassLabel, in which -1 means no label."""
    value = value.tolist() if getattr(value, "ndim", 2) < 2 else value
    if classes and isinstance(value, int | list):
        return [classes[number] for number in (value if isinstance(value, list) else [value]) if number >= 0]
    return os.fspath(value) if isinstance(value, os.PathLike) else list(value) if isinstance(value, tuple) else value
