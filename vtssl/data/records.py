"""The index of a split: where each image is, with its captions and labels."""

import copy
import hashlib
import json
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vtssl.data.images.decoding import StoredImage
from vtssl.errors import CannotScore
from vtssl.seeds import stable_hash

Warn = Callable[[str], None]
Fields = Mapping[str, str | list[str]]

# ImageNet-21k has fewer classes, and ImageNet fewer examples times classes.
MAX_CLASSES, MAX_LABEL_CELLS = 25_000, 2_000_000_000


class Record(NamedTuple):
    image: StoredImage
    captions: Sequence[str] = ()
    labels: Collection[str] = ()


class Row(NamedTuple):
    """A record as its file lists it."""

    place: str
    """Where a person would look for it, such as "row 12"."""
    record: Record
    ids: Sequence[str] = ()
    """What it is a part of, such as a product or a patient. Rows that share one are a group."""
    fields: Fields = {}
    """Its other columns."""


def document(sentences: Sequence[str], labels: Collection[str], place: str) -> Record:
    """The record of a text with no image. It is named by its content, so that its copies are held out together."""
    name = f"{stable_hash(*' '.join(sentences).split()):x}"
    # Its place keeps it from being merged with those copies.
    return Record(StoredImage(name, "", stable_hash(place), 0), sentences, labels)


def as_captions(labels: Iterable[str]) -> list[str]:
    """Class names as text for a tower to read."""
    return [label.replace("_", " ") for label in labels]


@lru_cache(2**16)
def class_key(label: str) -> str:
    """The same for the spellings of one class, such as Boat, BOAT and "boat.". But the letters a and A are two."""
    plain = " ".join(unicodedata.normalize("NFKC", label).split())
    return plain if len(plain) < 2 else plain.casefold().rstrip(".") or plain


def distinct_classes(labels: Iterable[str]) -> list[str]:
    """Each class once, as it is first spelt."""
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(class_key(label), label)
    return list(spellings.values())


def first_rows(digests: np.ndarray) -> np.ndarray:
    """For each row, the first that has its digest. A digest of 0 equals no other."""
    _, first, group = np.unique(digests, return_index=True, return_inverse=True)
    return np.where(digests == 0, np.arange(len(digests)), first[group])


class Strings:
    """Many strings in one buffer."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.ends = array("q", [0])

    def append(self, text: str) -> None:
        self.data += text.encode(errors="surrogatepass")
        self.ends.append(len(self.data))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> str:
        return self.data[self.ends[index] : self.ends[index + 1]].decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))

    def take(self, indices: np.ndarray) -> "Strings":
        taken, data, ends = Strings(), self.data, self.ends
        for index in indices.data:
            taken.data += data[ends[index] : ends[index + 1]]
            taken.ends.append(len(taken.data))
        return taken


class Records:
    """The records of a split, one for each image or document, in flat arrays. Sentences count as captions.

    Reading a Python object writes its reference count, so a forked worker would slowly copy a list of them.
    `classes` fixes the order of the classes and may name some that no image has. `multi_label` says that
    an image may have any number of labels; it also holds once some image has several.
    """

    def __init__(
        self, source: str, records: Iterable[Record | Row], classes: Iterable[str] = (), multi_label: bool = False
    ) -> None:
        self.source = source
        self.names, self.captions, self._fields = Strings(), Strings(), Strings()
        self._places, self._label_ids, self._ids = array("q"), array("q"), array("q")
        self._caption_ends, self._label_ends, self._id_ends = array("q", [0]), array("q", [0]), array("q", [0])
        containers: dict[str, int] = {}
        self.classes = distinct_classes(classes)
        class_ids = {class_key(name): index for index, name in enumerate(self.classes)}

        def class_id(name: str) -> int:
            if (index := class_ids.setdefault(class_key(name), len(class_ids))) == len(self.classes):
                self.classes.append(name)
            return index

        for entry in records:
            _, (image, captions, labels), ids, fields = entry if isinstance(entry, Row) else Row("", entry)
            self.names.append(image.name)
            container = containers.setdefault(image.container, len(containers))
            self._places.extend((container, image.offset, image.size))
            for caption in captions:
                if caption := caption.strip():
                    self.captions.append(caption)
            self._caption_ends.append(len(self.captions))
            self._label_ids.extend(sorted(set(map(class_id, labels))))
            self._label_ends.append(len(self._label_ids))
            self._ids.extend(map(stable_hash, ids))
            self._id_ends.append(len(self._ids))
            self._fields.append(json.dumps(fields, ensure_ascii=False) if fields else "")
        self._containers = list(containers)
        self.digests = np.zeros(len(self), dtype=np.int64)
        """Of each image's bytes, or of each text, once its source has read them. 0 where they are not known."""
        self.pictures = self.digests
        """The same, but equal for all copies of a picture, even those that were resized or saved again."""
        self.groups = self.digests
        """The same, but equal for all of a group, such as the photographs of one product."""
        self.sketches = np.zeros((len(self), 0), dtype=np.uint8)
        self.multi_label = multi_label or bool((self.label_counts() > 1).any())

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> Record:
        captions = range(self._caption_ends[row], self._caption_ends[row + 1])
        labels = self._label_ids[self._label_ends[row] : self._label_ends[row + 1]]
        return Record(self.image(row), [self.captions[i] for i in captions], [self.classes[i] for i in labels])

    def __iter__(self) -> Iterator[Record]:
        return (self[row] for row in range(len(self)))

    def image(self, row: int) -> StoredImage:
        container, offset, size = self._places[3 * row : 3 * row + 3]
        return StoredImage(self.names[row], self._containers[container], offset, size)

    def fields(self, row: int) -> dict[str, str | list[str]]:
        """The other columns of the record's first row, if the source was read with its labels."""
        return json.loads(self._fields[row] or "{}")

    def ids(self) -> tuple[np.ndarray, np.ndarray]:
        """The hash of every id, and the row that has it."""
        return np.array(self._ids, np.int64), np.repeat(np.arange(len(self)), np.diff(self._id_ends))

    def keep_ids(self, keep: np.ndarray) -> None:
        """`keep` is a mask of what `ids` gives."""
        ids, rows = self.ids()
        self._ids, self._id_ends = _array(ids[keep]), _array(rows[keep].searchsorted(np.arange(len(self) + 1)))

    def sharing_ids(self, other: "Records") -> np.ndarray:
        """A mask of the records that have an id which one of `other` has too."""
        ids, rows = self.ids()
        return np.bincount(rows[np.isin(ids, other.ids()[0])], minlength=len(self)) > 0

    def having(self, keep: np.ndarray, what: str, warn: Warn, unit: str = "images") -> "Records":
        """Like `select`, with a warning that the others lack `what`."""
        if not keep.all():
            warn(f"{np.sum(~keep)} {unit} of {self.source} have no {what} and are left out.")
        return self.select(keep)

    def with_text(self, warn: Warn) -> "Records":
        return self.having(self.caption_counts() > 0, "text", warn, "records")

    def select(self, keep: np.ndarray) -> "Records":
        """The records where the mask `keep` is true."""
        return self if keep.all() else self._joined(np.flatnonzero(keep), np.arange(keep.sum() + 1))

    def with_captions(self, keep: np.ndarray) -> "Records":
        """Only the captions where the mask `keep` is true, and the records that still have one."""
        records = copy.copy(self)
        records.captions = self.captions.take(np.flatnonzero(keep))
        records._caption_ends = _array(np.concatenate([[0], keep.cumsum()])[self._caption_ends])
        return records.select(records.caption_counts() > 0)

    def with_more_captions(self, rows: np.ndarray, texts: Sequence[str]) -> "Records":
        """Each of the `texts` follows the captions of its row."""
        records, every = copy.copy(self), copy.deepcopy(self.captions)
        for text in texts:
            every.append(text)
        owners = np.concatenate([np.arange(len(self)).repeat(self.caption_counts()), rows])
        records.captions = every.take(order := owners.argsort(kind="stable"))
        records._caption_ends = _array(owners[order].searchsorted(np.arange(len(self) + 1)))
        return records

    def merged(self) -> "Records":
        """Merges the records of each image into one, which takes the place of the first."""
        # Digests, since a dictionary of a million images would take more memory than the records.
        images = (hashlib.blake2b(ascii(tuple(self.image(row))).encode(), digest_size=16) for row in range(len(self)))
        digests = np.fromiter((image.digest() for image in images), "S16", len(self))
        _, first, group = np.unique(digests, return_index=True, return_inverse=True)
        return self if len(first) == len(self) else self._joined(*grouped(first[group]))

    def _joined(self, rows: np.ndarray, bounds: np.ndarray) -> "Records":
        """Joins rows[bounds[i] : bounds[i + 1]] into record i, which has the image of the first of them."""
        joined, first = copy.copy(self), rows[bounds[:-1]]
        joined.names, joined.digests = self.names.take(first), self.digests[first]
        joined.pictures, joined.sketches = self.pictures[first], self.sketches[first]
        joined.groups, joined._fields = self.groups[first], self._fields.take(first)
        ids, ends = _items(self._id_ends, rows)
        joined._ids, joined._id_ends = _array(np.asarray(self._ids)[ids]), _array(ends[bounds])
        joined._places = _array(np.asarray(self._places).reshape(-1, 3)[first])
        captions, ends = _items(self._caption_ends, rows)
        joined.captions, joined._caption_ends = self.captions.take(captions), _array(ends[bounds])
        labels, ends = _items(self._label_ends, rows)
        owners, kinds = np.repeat(np.arange(len(first)), np.diff(ends[bounds])), max(1, len(self.classes))
        owners, ids = np.divmod(np.unique(owners * kinds + np.asarray(self._label_ids)[labels]), kinds)
        joined._label_ids, joined._label_ends = _array(ids), _array(owners.searchsorted(np.arange(len(bounds))))
        joined.multi_label = self.multi_label or bool((joined.label_counts() > 1).any())
        return joined

    def first_copies(self) -> np.ndarray:
        """For each record, the first that has the same picture."""
        return first_rows(self.pictures)

    def first_in_group(self) -> np.ndarray:
        """For each record, the first of its group. The copies of a picture are always in one."""
        return first_rows(np.where(self.groups == 0, self.pictures, self.groups))

    def with_copies(self, mask: np.ndarray) -> np.ndarray:
        """A mask of these records and of their copies."""
        first = self.first_copies()
        return np.isin(first, first[mask])

    def captioned_by_labels(self) -> "Records":
        records = copy.copy(self)
        records.captions, records._caption_ends = Strings(), self._label_ends
        for caption in as_captions(self.classes[index] for index in self._label_ids):
            records.captions.append(caption.strip() or "_")
        return records

    def caption_counts(self) -> np.ndarray:
        return np.diff(self._caption_ends)

    def text(self, row: int) -> str:
        """All of a record's captions as one."""
        return " ".join(self[row].captions)

    def label_counts(self) -> np.ndarray:
        return np.diff(self._label_ends)

    def label_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each label that a record has, the record's row and the number of the class."""
        return np.repeat(np.arange(len(self)), self.label_counts()), np.array(self._label_ids, np.int64)

    def answered(self, multi_label: bool) -> np.ndarray:
        """A mask of the records whose labels are known. Only in multi-label data is having no label an answer."""
        return (self.label_counts() > 0) | multi_label

    def class_counts(self) -> np.ndarray:
        return np.bincount(self._label_ids, minlength=len(self.classes))

    def label_matrix(self, classes: Sequence[str]) -> np.ndarray:
        """The labels as booleans (images, classes). Classes are matched by name, as splits may differ in order."""
        if len(classes) > MAX_CLASSES or len(self) * len(classes) > MAX_LABEL_CELLS:
            raise CannotScore(
                f"{self.source} has {len(self):,} examples of {len(classes):,} classes. vtssl takes {MAX_CLASSES:,} "
                f"classes, and {MAX_LABEL_CELLS:,} examples times classes. Use fewer, or check data.label_column."
            )
        column = {class_key(name): index for index, name in enumerate(classes)}
        columns = np.array([column[class_key(name)] for name in self.classes], dtype=np.int64)
        matrix = np.zeros((len(self), len(classes)), dtype=bool)
        rows, own = self.label_pairs()
        matrix[rows, columns[own]] = True
        return matrix

    def by_class(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows sorted by class, and the bounds of each class among them. Every record must have one label."""
        return grouped(np.asarray(self._label_ids))

    def fingerprint(self) -> str:
        """A hash that changes when the images' names, their captions or their order do."""
        digest = hashlib.sha256()
        for part in (
            self.names.data,
            self.names.ends,
            self.captions.data,
            self.captions.ends,
            self._caption_ends,
        ):
            digest.update(part)
        return digest.hexdigest()

    def label_fingerprint(self) -> str:
        return f"{stable_hash(*self.classes, self._label_ids.tobytes(), self._label_ends.tobytes()):x}"

    def identity(self) -> str:
        """A hash that changes with any name, caption, label, group or other column, and with any image's bytes."""
        content = hashlib.sha256(self.digests.tobytes() + self.first_in_group().tobytes())
        content.update(self._fields.data)
        return f"{stable_hash(self.fingerprint(), self.label_fingerprint(), content.hexdigest()):x}"


def grouped(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows in the order of their keys, which are 0 or more, and the bounds of each key's rows."""
    rows = keys.argsort(kind="stable")
    return rows, np.flatnonzero(np.diff(keys[rows], prepend=-1, append=-1))


def _items(ends: array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The item numbers of `rows` in turn, and their new ends. Row r owns the items from ends[r] to ends[r + 1]."""
    starts, counts = np.asarray(ends)[rows], np.diff(ends)[rows]
    new_ends = np.concatenate([[0], counts.cumsum()])
    return np.arange(new_ends[-1]) + np.repeat(starts - new_ends[:-1], counts), new_ends


def _array(numbers: np.ndarray) -> array:
    """Converts to a standard array, which is faster to index than NumPy's and gives Python integers."""
    return array("q", numbers.astype(np.int64).tobytes())
