"""Parquet, with image paths or, as Hugging Face datasets writes it, with the images inside."""

from collections.abc import Iterator
from pathlib import Path

from vtssl.data.sources.listing import Listing, Request, Row, SplitReaders
from vtssl.data.sources.readers.columns import Columns
from vtssl.data.sources.scratch import ImageStore
from vtssl.errors import InputError, first_line, needs_extra


def read(path: Path, data: Request) -> SplitReaders:
    return {"train": lambda: Listing(str(path), _rows(path, data))}


def _rows(path: Path, data: Request) -> Iterator[Row]:
    with needs_extra("parquet"):
        import pyarrow.parquet
    try:
        file = pyarrow.parquet.ParquetFile(path)
        every = Columns(file.schema_arrow.names, path, data)
        names = [
            every.names[position] for position in (every.image, every.caption, every.label) if position is not None
        ]
        batches = file.iter_batches(256, columns=list(dict.fromkeys(names)))
        columns, store = Columns(names, path, data), ImageStore(path.name)
        for number, entry in enumerate((entry for batch in batches for entry in batch.to_pylist()), start=1):
            if entry[names[0]] is not None or any(entry.values()):
                yield columns.row([entry[name] for name in names], f"row {number}", store)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({first_line(error)}).") from None
