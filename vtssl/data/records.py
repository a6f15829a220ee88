"""The index of a split: where each image is, with its captions and labels."""

import hashlib
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vtssl.data.images import StoredImage


class Record(NamedTuple):
    image: StoredImage
    captions: Sequence[str] = ()
    labels: Collection[str] = ()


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


class Records:
    """One record an image, held in flat arrays.

    Reading a Python object writes its reference count, so a forked worker would slowly copy a list of them.
    `classes` fixes the order of the classes and may name some that no image has. `multi_label` says that
    an image may have any number of labels; it also holds once some image has several.
    """

    def __init__(
        self, source: str, records: Iterable[Record], classes: Iterable[str] = (), multi_label: bool = False
    ) -> None:
        self.source = source
        self.names, self.captions = Strings(), Strings()
        self._places, self._label_ids = array("q"), array("i")
        self._caption_ends, self._label_ends = array("q", [0]), array("q", [0])
        containers: dict[str, int] = {}
        class_ids = {name: index for index, name in enumerate(dict.fromkeys(classes))}
        for image, captions, labels in records:
            self.names.append(image.name)
            container = containers.setdefault(image.container, len(containers))
            self._places.extend((container, image.offset, image.size))
            for caption in captions:
                if caption := caption.strip():
                    self.captions.append(caption)
            self._caption_ends.append(len(self.captions))
            self._label_ids.extend(sorted({class_ids.setdefault(name, len(class_ids)) for name in labels}))
            self._label_ends.append(len(self._label_ids))
        self._containers = list(containers)
        self.classes = list(class_ids)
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

    def select(self, keep: np.ndarray) -> "Records":
        """The records where the mask `keep` is true."""
        if keep.all():
            return self
        return Records(
            self.source, (self[row] for row in np.flatnonzero(keep).tolist()), self.classes, self.multi_label
        )

    def caption_counts(self) -> np.ndarray:
        return np.diff(self._caption_ends)

    def label_counts(self) -> np.ndarray:
        return np.diff(self._label_ends)

    def label_matrix(self, classes: Sequence[str]) -> np.ndarray:
        """Booleans (images, classes). Classes are matched by name, since two splits may order them differently."""
        column = {name: index for index, name in enumerate(classes)}
        columns = np.array([column[name] for name in self.classes], dtype=np.int64)
        matrix = np.zeros((len(self), len(classes)), dtype=bool)
        matrix[np.repeat(np.arange(len(self)), self.label_counts()), columns[np.asarray(self._label_ids)]] = True
        return matrix

    def by_class(self) -> tuple[np.ndarray, np.ndarray]:
        """For records of one label each: their rows class by class, and where each class starts and the last ends."""
        labels = np.asarray(self._label_ids)
        rows = labels.argsort(kind="stable")
        return rows, np.flatnonzero(np.diff(labels[rows], prepend=-1, append=-1))

    def fingerprint(self) -> str:
        """Changes when the images' names, their captions or their order do."""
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
