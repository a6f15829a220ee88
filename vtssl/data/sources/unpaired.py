"""Images without captions and texts without images, from which only a teacher's student can learn."""

from collections.abc import Iterator
from pathlib import Path

from vtssl.data.images.decoding import NO_NAME, StoredImage
from vtssl.data.records import Record, Row
from vtssl.data.sources.formats import open_source
from vtssl.data.sources.listing import Listing, Request
from vtssl.data.sources.readers.text import read_lines
from vtssl.errors import InputError


def with_images_only(listing: Listing, texts: list[str]) -> Listing:
    """As it is read, the captions of the rows that name no image go to `texts`."""

    def rows() -> Iterator[Row]:
        for row in listing.checked_rows():
            if row.record.image.name.startswith(NO_NAME):
                texts.extend(filter(None, map(str.strip, row.record.captions)))
            else:
                yield row

    return listing._replace(rows=rows())


def unpaired_rows(source: str, data: Request) -> Iterator[Row]:
    if source.lower().endswith(".txt"):
        lines = enumerate(read_lines(Path(source), data.encoding), 1)
        return (Row(f"line {n} of {source}", Record(StoredImage(NO_NAME, ""), [line])) for n, line in lines)
    # Its folders are not classes, and the settings for the columns of data.train are not for it.
    own = Request(encoding=data.encoding, format="images" if Path(source).is_dir() else None, needs=data.needs)
    if "train" not in (parts := open_source(source, own, "data.unpaired")):
        raise InputError(f"{source} has only the splits {' and '.join(parts)}, which must not be trained on.")
    return (row._replace(record=row.record._replace(labels=())) for row in parts["train"]().rows)
