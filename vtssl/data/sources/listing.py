"""What a reader gives: rows as its file lists them. Rows of one image become one record."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple, Self

from vtssl.console import is_main_process, log
from vtssl.data.records import Records, Row
from vtssl.errors import InputError
from vtssl.registry import Needs
from vtssl.settings.sections import Source

MAX_CAPTION = 100_000
MAX_ROWS = 20_000_000


@dataclass(frozen=True)
class Request(Source):
    """What a reader is told: the settings of the source, and what each record must have."""

    needs: Needs = Needs(images=True, texts=True)  # noqa: RUF009
    is_for_training: bool = True
    """False for a source that is named as the validation or the test set."""
    wants_fields: bool = False
    """Whether a row's other columns are kept."""
    training_labels: list[Any] = field(default_factory=list, compare=False)
    """The training source's `LabelColumn`, once that source is open. Copies of a request share the list."""
    training_products: list[Any] = field(default_factory=list, compare=False)
    """The same for its `Products`."""
    _said: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(cls, data: Source, needs: Needs, wants_fields: bool = False) -> Self:
        settings = {setting.name: getattr(data, setting.name) for setting in fields(Source)}
        return cls(**settings, needs=needs, wants_fields=wants_fields)

    @property
    def finds_splits(self) -> bool:
        """Whether a column, or a folder within a path, may assign a row to a split."""
        return self.split_column is not None

    def warn_once(self, message: str) -> None:
        """A file is read once for each of its splits, and by each process."""
        if message not in self._said and is_main_process():
            log.warning(message)
        self._said.add(message)


def check_rows(source: object, count: int, unit: str = "rows") -> None:
    if count > MAX_ROWS:
        raise InputError(
            f"{source} has more than {MAX_ROWS:,} {unit}, the most that vtssl indexes in memory. "
            "Use a part of it, or train on shards behind a URL, which are streamed."
        )


class Listing(NamedTuple):
    """One split as its reader found it."""

    source: str
    rows: Iterable[Row]
    classes: Sequence[str] = ()
    multi_label: bool = False
    with_labels: Callable[[], "Listing"] | None = None
    """The same listing with its labels, where those cost extra to read or may be refused as unclear."""

    def checked_rows(self, reads_images: bool = True) -> Iterator[Row]:
        for count, row in enumerate(self.rows, start=1):
            check_rows(self.source, count)
            if any(len(caption) > MAX_CAPTION for caption in row.record.captions):
                raise InputError(
                    f"{self.source}, {row.place}: a caption has more than {MAX_CAPTION:,} characters. "
                    "Give each caption or sentence a line of its own."
                )
            if reads_images and row.record.image.size < 0 and "://" in row.record.image.name:
                raise InputError(
                    f"{self.source}, {row.place}: the image is a URL, and vtssl fetches none. Download the images "
                    "first, as with `wget -x -i urls.txt`, and name their folder as data.images. For very many, "
                    "img2dataset is faster, and its shards can be read as they are."
                )
            yield row

    def records(self, reads_images: bool = True) -> Records:
        return Records(self.source, self.checked_rows(reads_images), self.classes, self.multi_label).merged()


# A source's splits, under "train" and perhaps "val" and "test". Each is read only when it is called.
SplitReaders = dict[str, Callable[[], Listing]]


class AlsoVal(partial[Listing]):
    """The reader of a published test set that is the validation set too, unless the settings give another."""


def val_as_test(parts: SplitReaders) -> SplitReaders:
    return parts | {"test": AlsoVal(parts["val"])} if "val" in parts else parts
