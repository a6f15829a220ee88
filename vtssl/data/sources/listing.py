"""What a reader gives: rows as its file lists them. Rows of one image become one record."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import NamedTuple, Self

from vtssl.console import is_main_process, log
from vtssl.data.records import Record, Records
from vtssl.errors import InputError
from vtssl.settings.sections import Source
from vtssl.tables import Needs

MAX_CAPTION = 100_000


@dataclass(frozen=True)
class Request(Source):
    """What a reader is told: the settings of the source, and what each record must have."""

    needs: Needs = Needs(images=True, texts=True)  # noqa: RUF009
    is_for_training: bool = True
    """False for a source that is named as the validation or the test set."""
    _said: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(cls, data: Source, needs: Needs) -> Self:
        return cls(**{setting.name: getattr(data, setting.name) for setting in fields(Source)}, needs=needs)

    @property
    def finds_splits(self) -> bool:
        """Whether a column, or a folder within a path, may assign a row to a split."""
        return self.version > 1 and self.split_column is not None

    def warn_once(self, message: str, topic: str = "") -> None:
        """A file is read once for each of its splits, and by each process."""
        if (topic or message) not in self._said and is_main_process():
            log.warning(message)
        self._said.add(topic or message)


class Row(NamedTuple):
    place: str
    """Where a person would look for it, such as "row 12"."""
    record: Record


class Listing(NamedTuple):
    """One split as its reader found it."""

    source: str
    rows: Iterable[Row]
    classes: Sequence[str] = ()
    multi_label: bool = False
    with_labels: Callable[[], "Listing"] | None = None
    """The same listing with its labels, where those cost extra to read."""

    def checked_rows(self, reads_images: bool = True) -> Iterator[Row]:
        for row in self.rows:
            if any(len(caption) > MAX_CAPTION for caption in row.record.captions):
                raise InputError(
                    f"{self.source}, {row.place}: a caption has more than {MAX_CAPTION:,} characters. "
                    "Give each caption or sentence a line of its own."
                )
            if reads_images and row.record.image.size < 0 and "://" in row.record.image.name:
                raise InputError(
                    f"{self.source}, {row.place}: the image is a URL, and vtssl reads files. "
                    "Download the images first; the shards that img2dataset makes can be read as they are."
                )
            yield row

    def records(self, reads_images: bool = True) -> Records:
        rows = (row.record for row in self.checked_rows(reads_images))
        return Records(self.source, rows, self.classes, self.multi_label).merged()


# A source's splits, under "train" and perhaps "val" and "test". Each is read only when it is called.
SplitReaders = dict[str, Callable[[], Listing]]


class AlsoVal(partial[Listing]):
    """The reader of a published test set that is the validation set too, unless the settings give another."""


def val_as_test(parts: SplitReaders) -> SplitReaders:
    return parts | {"test": AlsoVal(parts["val"])} if "val" in parts else parts
