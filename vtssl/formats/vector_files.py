"""The files that `vtssl embed` writes, a block of rows at a time."""

import json
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import numpy as np

from vtssl.console import log
from vtssl.errors import InputError, needs_extra

# An array of texts may have this many characters, or else so many times as many as the texts themselves.
_ALWAYS_FITS, _MOST_PADDING = 2**22, 8


class Block(NamedTuple):
    ids: list[str]
    z: np.ndarray
    fields: Sequence[Mapping[str, str | list[str]]]
    unreadable: list[str]


class Layout(NamedTuple):
    columns: dict[str, bool]
    """Each of the manifest's columns, with whether any of its cells is a list."""
    about: dict[str, str]


class VectorFormat(NamedTuple):
    write: Callable[[Iterable[Block], Layout, Path], None]
    """It may leave scratch files beside the path."""
    is_earlier: Callable[[Path, dict[str, str]], bool]
    """Whether a file is what the same command wrote before, and so may be replaced."""
    reading: str


def format_of(out: Path) -> VectorFormat:
    if out.suffix.lower() == ".npz":
        return VectorFormat(_write_npz, lambda *_: False, 'numpy.load({!r})["features"]')
    if out.suffix.lower() != ".parquet":
        raise InputError(f"--out is {out}, but its name must end in .npz or .parquet, which says what to write.")
    with needs_extra("parquet"):
        import pyarrow.parquet  # noqa: F401
    return VectorFormat(_write_parquet, _is_earlier_parquet, "pyarrow.parquet.read_table({!r})")


def _write_parquet(blocks: Iterable[Block], layout: Layout, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    names, writer = _column_names(layout.columns), None
    about = layout.about | {"columns": json.dumps(["id", "embedding", *names.values()])}
    with ExitStack() as opened:
        for ids, z, fields, _ in (block for block in blocks if block.ids):
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(z.astype("<f4").ravel()), z.shape[1])
            columns = {"id": pa.array(map(_encodable, ids), pa.string()), "embedding": vectors}
            for name, has_lists in layout.columns.items():
                cells = [_cell(own.get(name), has_lists) for own in fields]
                columns[names[name]] = pa.array(cells, pa.list_(pa.string()) if has_lists else pa.string())
            table = pa.table(columns, metadata=about)
            writer = writer or opened.enter_context(pq.ParquetWriter(path, table.schema, use_dictionary=False))
            writer.write_table(table)


def _column_names(columns: Iterable[str]) -> dict[str, str]:
    """Databases ignore case in a column's name, so a manifest's ID must make way too."""
    names, taken = {}, {"id", "embedding"}
    for column in columns:
        name = _encodable(column)
        while name.casefold() in taken:
            name = f"manifest_{name}"
        names[column] = name
        taken.add(name.casefold())
    return names


def _cell(cell: str | list[str] | None, as_list: bool) -> Any:
    if isinstance(cell, str):
        return [_encodable(cell)] if as_list else _encodable(cell)
    return cell and [*map(_encodable, cell)]


def _encodable(text: str) -> str:
    """A file's name need not be UTF-8, and Parquet's strings must."""
    return text.encode(errors="backslashreplace").decode()


def _is_earlier_parquet(path: Path, about: dict[str, str]) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with suppress(OSError, ValueError, KeyError, pa.ArrowException):
        stored = (schema := pq.read_schema(path)).metadata or {}
        is_same = all(stored[key.encode()].decode() == value for key, value in about.items())
        return is_same and json.loads(stored[b"columns"]) == schema.names  # Or the user has added some.
    return False


def _write_npz(blocks: Iterable[Block], layout: Layout, path: Path) -> None:
    """An array's header needs its shape, so the rows first go to scratch files."""
    # Quoted, so that a column's name is never a path in the archive.
    quoted = ("fields/" + re.sub(r"[%/\\\x00-\x1f]", lambda mark: quote(mark[0], safe=""), n) for n in layout.columns)
    arrays = [_Texts(name, path.with_name(str(n))) for n, name in enumerate(["ids", "unreadable", *quoted])]
    width = 0
    with path.with_name("z").open("w+b") as vectors:
        for ids, z, fields, unreadable in blocks:
            vectors.write(z.astype("<f4").tobytes())
            width = z.shape[1] if ids else width
            cells = ([own.get(name, "") for own in fields] for name in layout.columns)
            every: list[Any] = [ids, unreadable, *cells]
            for array, texts in zip(arrays, every, strict=True):
                array.extend([text if isinstance(text, str) else "; ".join(text) for text in texts])
        vectors.seek(0)
        with zipfile.ZipFile(path, "w") as archive:
            with _array(archive, "features", "<f4", (arrays[0].count, width)) as member:
                shutil.copyfileobj(vectors, member)
            for array in arrays:
                array.copy_to(archive)
            with _array(archive, "model", (model := np.array(layout.about["model"])).dtype.str, ()) as member:
                member.write(model.tobytes())


class _Texts:
    """Texts on their way into an array of fixed width, the only kind that NumPy stores without a pickle."""

    def __init__(self, name: str, path: Path) -> None:
        self.count, self._width, self._letters, self._name, self._path = 0, 1, 0, name, path
        path.touch()

    def extend(self, texts: list[str]) -> None:
        self.count += len(texts)
        self._width, self._letters = max([self._width, *map(len, texts)]), self._letters + sum(map(len, texts))
        with self._path.open("a") as file:
            file.writelines(f"{json.dumps(text)}\n" for text in texts)

    def copy_to(self, archive: zipfile.ZipFile) -> None:
        widest = max(_ALWAYS_FITS, _MOST_PADDING * self._letters) // max(1, self.count)
        if self._width > widest:
            log.warning(
                f"`{self._name}` holds only the first {widest:,} characters of each line, since NumPy would pad "
                f"all to the longest, of {self._width:,}. The features are not affected."
            )
        kind = f"<U{min(self._width, widest)}"
        with _array(archive, self._name, kind, (self.count,)) as member, self._path.open() as lines:
            for line in lines:
                member.write(np.array(json.loads(line), kind).tobytes())


def _array(archive: zipfile.ZipFile, name: str, kind: str, shape: tuple[int, ...]) -> IO[bytes]:
    entry = zipfile.ZipInfo(f"{name}.npy")
    # Text of fixed width is mostly padding.
    entry.compress_type = zipfile.ZIP_DEFLATED if "U" in kind else zipfile.ZIP_STORED
    member = archive.open(entry, "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": kind, "fortran_order": False, "shape": shape})
    return member
