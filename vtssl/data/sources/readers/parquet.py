"""Parquet, with image paths or, as Hugging Face datasets writes it, with the images inside."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from vtssl.data.images.decoding import StoredImage
from vtssl.data.sources.listing import Listing, Row, SplitReaders
from vtssl.data.sources.readers.columns import Columns
from vtssl.data.sources.scratch import scratch_file
from vtssl.errors import InputError, first_line, needs_extra
from vtssl.settings.sections import Data


def read(path: Path, data: Data) -> SplitReaders:
    return {"train": lambda: Listing(str(path), _rows(path, data))}


def _rows(path: Path, data: Data) -> Iterator[Row]:
    with needs_extra("parquet"):
        import pyarrow.parquet
    try:
        file = pyarrow.parquet.ParquetFile(path)
        every = Columns(file.schema_arrow.names, path, data)
        names = [
            every.names[position] for position in (every.image, every.caption, every.label) if position is not None
        ]
        batches = file.iter_batches(256, columns=list(dict.fromkeys(names)))
        entries = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from _placed(([entry[name] for name in names] for entry in entries), Columns(names, path, data), path)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({first_line(error)}).") from None


def _placed(rows: Iterator[list], columns: Columns, path: Path) -> Iterator[Row]:
    """Images that are inside the file are copied out, since Parquet cannot seek to one row."""
    copy, copied = scratch_file(path.name), dict[tuple, StoredImage]()
    with copy.open("wb") as images:
        for number, (cell, *rest) in enumerate(rows, start=1):
            place, image = f"row {number}", None
            name, content = (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (cell, None)
            if isinstance(cell, bytes):
                name, content = None, cell
            if isinstance(content, bytes):
                # An image with several captions is repeated in each of its rows.
                if (key := (name, hashlib.sha256(content).digest())) not in copied:
                    copied[key] = StoredImage(
                        str(name or key[1].hex()[:16]), str(copy), images.tell(), images.write(content)
                    )
                    images.flush()
                image = copied[key]
            if cell is not None or any(rest):
                yield columns.row([name, *rest], place, image)
