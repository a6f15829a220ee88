"""Parquet and Arrow, with image paths or, as Hugging Face datasets writes them, with the images inside."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from vtssl.data.images.decoding import is_image_name
from vtssl.data.sources.listing import Request, SplitReaders, check_rows
from vtssl.data.sources.parts import Opener, joined
from vtssl.data.sources.readers.cells import is_blank, plain_value
from vtssl.data.sources.readers.column_names import preview
from vtssl.data.sources.readers.columns import Columns, Line
from vtssl.data.sources.readers.folders import is_visible, visible_files
from vtssl.data.sources.readers.manifest import Manifest, entry_lines
from vtssl.data.sources.readers.text import parse_json, read_text
from vtssl.data.sources.split_names import split_in, split_of
from vtssl.errors import InputError, first_line, needs_extra

_NUMBERED = re.compile(r"(.*-)(\d{1,6})-of-(\d{1,6})(?:-\w+)?\.parquet")
_HEAVY = re.compile(r"binary|extension|duration|list<.*(float|double|int|time|date)")
_AT_ONCE = 256


class _File(NamedTuple):
    schema: Any
    rows: int
    batches: Callable[[list[str]], Iterable[Any]]
    """Reads the columns that are named."""


def read(path: Path, data: Request) -> SplitReaders:
    if (numbered := _NUMBERED.fullmatch(path.name)) and int(numbered[3]) > 1:
        data.warn_once(f"{path} is one of {int(numbered[3])} shards. To read them all, name their folder.")
    return _manifest(path, [path], data).splits(data)


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote a data set to the folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def read_saved(folder: Path, data: Request) -> SplitReaders:
    """Only the files that state.json lists, since `map` and `filter` leave their caches in the same folder."""
    state = parse_json(read_text(folder / "state.json", "utf-8"), folder / "state.json")
    try:
        first, *others = (folder / Path(file["filename"]).name for file in state["_data_files"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{folder / 'state.json'} lists no files. Save the data set again.") from None
    return _manifest(folder, [first, *others], data).splits(data)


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
    with _opened(files[0]) as (schema, _, _):
        columns, classes = Columns(schema.names, files[0], data), _class_names(schema)

    def lines() -> Iterator[Line]:
        return (line for path in files for line in _lines(path, f"{path.name}, " * (len(files) > 1), data))

    listed = [] if columns.label is None else classes.get(columns.names[columns.label], [])
    has_split = columns.split is not None or any("split: " in str(column.type).lower() for column in schema)
    return Manifest(source, lines, lambda: has_split, holds_images=True, classes=listed)


def _count(path: Path) -> int:
    with _opened(path) as file:
        return file.rows


def _lines(path: Path, where: str, data: Request) -> Iterator[Line]:
    with _opened(path) as (schema, _, batches):
        columns, classes = Columns(schema.names, path, data), _class_names(schema)
        kinds = {column.name: str(column.type) for column in schema}
        nested = {
            name for name, kind in kinds.items() if "struct<" in kind and not re.search(r"\bbytes: \w*binary", kind)
        }
        # Further images and vectors would take most of the time, and are no fields.
        fields = {name for name in columns.fields.values() if not _HEAVY.search(kinds.get(name, "binary"))}
        wanted = (columns if nested else columns.checked()).used() | nested | fields

        def entries() -> Iterator[tuple[str, Any]]:
            rows = (row for batch in batches([name for name in kinds if name in wanted]) for row in _as_rows(batch))
            for number, row in enumerate(rows, start=1):
                if not all(map(is_blank, row.values())):
                    try:
                        yield f"{where}row {number}", {n: plain_value(cell, classes.get(n)) for n, cell in row.items()}
                    except TypeError as error:
                        raise InputError(f"{path}, row {number}: {error}.") from None

        yield from entry_lines(entries(), path, data)


def _as_rows(batch: Any) -> Iterator[dict[str, Any]]:
    # Arrow prints any time, whereas Python has no nanoseconds and no year beyond 9999.
    cells = (own.cast("string") if str(own.type).startswith(("time", "date")) else own for own in batch.columns)
    rows = zip(*(own.to_pylist() for own in cells), strict=True)
    return (dict(zip(batch.schema.names, row, strict=True)) for row in rows)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names of each ClassLabel column, which Hugging Face keeps in the schema."""
    found = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
                found[column] = list(map(str, inner["names"]))
    return found


@contextmanager
def _opened(path: Path) -> Iterator[_File]:
    with needs_extra("parquet"):
        import pyarrow.parquet
    try:
        if path.suffix == ".arrow":
            with pyarrow.memory_map(str(path)) as mapped:
                table = pyarrow.ipc.open_stream(mapped).read_all()
                yield _File(table.schema, len(table), lambda names: table.select(names).to_batches(_AT_ONCE))
        else:
            with pyarrow.parquet.ParquetFile(path) as file:
                yield _File(file.schema_arrow, file.metadata.num_rows, lambda n: file.iter_batches(_AT_ONCE, columns=n))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        kind = "Arrow" if path.suffix == ".arrow" else "Parquet"
        raise InputError(f"{path} cannot be read as {kind} ({first_line(error)}).") from None
