"""Parquet, with image paths or, as Hugging Face datasets writes it, with the images inside. One file, or shards."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vtssl.data.images.decoding import is_image_name
from vtssl.data.sources.listing import Request, SplitReaders, check_rows
from vtssl.data.sources.parts import Opener, joined
from vtssl.data.sources.readers.cells import plain_value
from vtssl.data.sources.readers.columns import Columns, preview
from vtssl.data.sources.readers.folders import is_visible, visible_files
from vtssl.data.sources.readers.manifest import Line, Manifest
from vtssl.data.sources.split_names import split_in, split_of
from vtssl.errors import InputError, first_line, needs_extra

_NUMBERED = re.compile(r"(.*-)(\d{1,6})-of-(\d{1,6})(?:-\w+)?\.parquet")


def read(path: Path, data: Request) -> SplitReaders:
    if (numbered := _NUMBERED.fullmatch(path.name)) and int(numbered[3]) > 1:
        data.warn_once(f"{path} is one of {int(numbered[3])} shards. To read them all, name their folder.")
    return _manifest(path, [path], data).splits(data)


def shards_in(folder: Path, data: Request) -> list[Path]:
    """The Parquet files of a folder, unless they only lie beside its images or texts, as img2dataset leaves them."""
    near = [path for path in sorted([*folder.glob("*.parquet"), *folder.glob("*/*.parquet")]) if is_visible(path.name)]
    if any(_NUMBERED.fullmatch(path.name) or split_in(path.stem) for path in near):
        return near
    found = []
    for above, files in visible_files(folder):
        if not data.format and any(is_image_name(name) or name.endswith(".txt") for name in files):
            return []
        found += [folder / above / name for name in files if name.lower().endswith(".parquet")]
    return found


def read_shards(source: Path, files: Sequence[Path], data: Request) -> SplitReaders:
    """The shards' names say their splits. `source` is their folder, or a pattern in it."""
    if not files:
        raise InputError(f"There is no Parquet file at {source}.")
    root, groups = source if source.is_dir() else source.parent, dict[str | None, list[Path]]()
    for file in files:
        groups.setdefault(split_in(file.stem) or split_of(file.parent.name if file.parent != root else ""), []).append(
            file
        )
    if source.is_dir():
        _check_whole(files)
    if groups.keys() == {None}:
        return _manifest(source, files, data).splits(data)
    if others := groups.pop(None, None):
        data.warn_once(f"{len(others)} files of {source}, such as {others[0].name}, name no split and are left out.")
    for own in groups.values():
        if len(folders := dict.fromkeys(file.parent.relative_to(root).as_posix() for file in own)) > 1:
            raise InputError(f"{source} holds several data sets, in {preview(folders)}. Name the folder of one.")
    if len(groups) == 1:
        ((split, own),) = groups.items()
        parts = _manifest(source, own, data).splits(data)
        # A column overrules the one name that all files have.
        return parts if parts.keys() != {"train"} or not data.finds_splits else {str(split): parts["train"]}

    def part(label: Path, own: list[Path]) -> tuple[Path, Opener]:
        return label, lambda request: _manifest(label, own, request).splits(request)

    return joined({str(split): part(Path(f"{source} ({split})"), own) for split, own in groups.items()}, data)


def _check_whole(files: Sequence[Path]) -> None:
    series: dict[tuple[Path, str, int], set[int]] = {}
    for file in files:
        if numbered := _NUMBERED.fullmatch(file.name):
            series.setdefault((file.parent, numbered[1], int(numbered[3])), set()).add(int(numbered[2]))
    for (folder, start, count), numbers in series.items():
        if len(numbers) < count:
            raise InputError(
                f"{folder} has only {len(numbers)} of the {count} shards {start}*.parquet. "
                f"Download the rest; or, to read those that are there, name them as '{folder / '*.parquet'}'."
            )


def _manifest(source: Path, files: Sequence[Path], data: Request) -> Manifest:
    check_rows(source, sum(map(_count, files)))
    with _opened(files[0]) as first:
        columns, classes = Columns(first.schema_arrow.names, files[0], data), _class_names(first.schema_arrow, data)

    def lines() -> Iterator[Line]:
        return (line for path in files for line in _lines(path, f"{path.name}, " * (len(files) > 1), data))

    listed = [] if columns.label is None else classes.get(columns.names[columns.label], [])
    return Manifest(source, lines, lambda: columns.has_split, holds_images=True, classes=listed)


def _count(path: Path) -> int:
    with _opened(path) as file:
        return file.metadata.num_rows


def _lines(path: Path, where: str, data: Request) -> Iterator[Line]:
    with _opened(path) as file:
        names, classes = Columns(file.schema_arrow.names, path, data).used(), _class_names(file.schema_arrow, data)
        batches, columns = file.iter_batches(256, columns=list(dict.fromkeys(names))), Columns(names, path, data)
        for number, entry in enumerate((entry for batch in batches for entry in batch.to_pylist()), start=1):
            if entry[names[0]] is not None or any(entry.values()):
                try:
                    cells = [plain_value(entry[name], classes.get(name)) for name in names]
                except TypeError as error:
                    raise InputError(f"{path}, row {number}: {error}.") from None
                yield Line(columns, cells, f"{where}row {number}")


def _class_names(schema: Any, data: Request) -> dict[str, list[str]]:
    """The names of each ClassLabel column, which Hugging Face keeps in the schema."""
    found = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
                found[column] = list(map(str, inner["names"]))
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with needs_extra("parquet"):
        import pyarrow.parquet
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({first_line(error)}).") from None
