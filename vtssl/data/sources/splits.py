"""From the `data` settings to the records of each split."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Records
from vtssl.data.sources.formats import SUFFIXES, only_part, open_root, open_source
from vtssl.data.sources.listing import AlsoVal, Listing, Request, SplitReaders
from vtssl.data.sources.readers import dataset
from vtssl.data.sources.scratch import StorePath
from vtssl.data.sources.shards.catalogue import Catalogue, catalogues, is_url
from vtssl.errors import InputError
from vtssl.seeds import stable_hash
from vtssl.settings.sections import Source
from vtssl.tables import Needs

DEFAULT_SHARE, MOST_BY_DEFAULT = 0.1, 5000
_TRIED = 50


class Splits:
    """The training, validation and test records of a source. Each split is read when it is first asked for.

    `labels` asks for labels even if they cost extra to read, as COCO's do. `datasets` holds the splits that were
    given in Python, under the names of their arguments: dataset and val_dataset.
    """

    def __init__(
        self, data: Source, needs: Needs = Request.needs, labels: bool = False, datasets: Mapping[str, Any] = {}
    ) -> None:
        self._data = Request(**{field.name: getattr(data, field.name) for field in fields(Source)}, needs=needs)
        self._labels = labels or needs.labels
        self._datasets = datasets

    @cached_property
    def train(self) -> Records:
        return self._index("train") if self._has_own_val else self._divided[0]

    @cached_property
    def val(self) -> Records | None:
        if self._has_own_val:
            return self._index("val")
        # Holding images out of a stream would take a pass over all of it.
        return None if self.stream else self._divided[1] or None

    @cached_property
    def test(self) -> Records:
        if self._data.test is None:
            source = self._data.train or self._data.root
            if not (source and "test" in self._parts):
                own = f", and {source} has no test split of its own" if source else ""
                raise InputError(f"There is no test set: data.test is not set{own}. Name one with --data.test.")
            if isinstance(self._parts["test"], AlsoVal) and self._has_own_val and not self._names_val:
                raise InputError(
                    f"There is no test set: that of {source} is the validation set. "
                    "Name another with --data.test, or train with a data.val_share above 0, which leaves it unused."
                )
        return self._index("test")

    @cached_property
    def stream(self) -> Catalogue | None:
        """The training shards, if they are behind URLs."""
        # Records are drawn by class or by sentence through an index, so for those the shards are downloaded.
        needs = self._data.needs
        if self._data.train and is_url(self._data.train) and needs.images and not needs.labels:
            return catalogues(self._data.train).get("train")
        return None

    @property
    def has_train(self) -> bool:
        return "dataset" in self._datasets or self._data.train is not None or self._data.root is not None

    @property
    def is_held_out(self) -> bool:
        return not self._has_own_val

    def listings(self) -> dict[str, Listing]:
        """The splits as their files list them, with nothing held out."""
        return {split: self._listing(split) for split in ("train", "val")[: 1 + self._has_own_val]}

    def warn_of_overlap(self, warn: Callable[[str], None]) -> None:
        if self.val:
            self._warn_of_shared(self.val, "validation", self.train, "training", warn)

    def warn_of_test_overlap(self, warn: Callable[[str], None]) -> None:
        test = self.test
        # Comparing with a stream would download all of it.
        present = {"training": self.has_train and not self.stream, "validation": self.has_train or self._names_val}
        for name in filter(present.get, present):
            try:
                other = self.train if name == "training" else self.val
            except InputError as error:
                # The test set may still be scored where the other data is gone.
                warn(f"The test set is not checked for overlap with the {name} set. {error}")
                continue
            if other:
                self._warn_of_shared(test, "test", other, name, warn)

    def _warn_of_shared(
        self, scored: Records, name: str, other: Records, other_name: str, warn: Callable[[str], None]
    ) -> None:
        files = {PurePosixPath(path).name for path in scored.names}
        suspects = (row for row, path in enumerate(other.names) if path.rpartition("/")[2] in files)
        seen = {_identity(other, row) for row in suspects}
        both = [row for row in range(len(scored)) if seen and _identity(scored, row) in seen]
        if both:
            unit, example = "images", scored.names[both[0]]
            if not self._data.needs.images:
                unit, example = "texts", repr(scored.text(both[0])[:60])
            warn(
                f"{len(both)} {name} {unit}, such as {example}, are {other_name} {unit} too. "
                "Results on them will look better than they are."
            )

    @cached_property
    def _parts(self) -> SplitReaders:
        if "dataset" in self._datasets:
            return {"train": partial(dataset.read, self._datasets["dataset"], "dataset", self._data)}
        if self._data.train is not None:
            return open_source(self._data.train, self._data, "data.train")
        if self._data.root is None:
            raise InputError("There is no data to read. Set --data.train or --data.root.")
        return open_root(Path(self._data.root), self._data)

    @property
    def _names_val(self) -> bool:
        return self._data.val is not None or "val_dataset" in self._datasets

    @cached_property
    def _has_own_val(self) -> bool:
        return self._names_val or ("val" in self._parts and not (self._data.val_share and not self.stream))

    @cached_property
    def _divided(self) -> tuple[Records, Records]:
        """Holds out the images whose names have the lowest hashes, so neither the seed nor the row order matters."""
        records, share = self._index("train"), self._data.val_share
        count = min(int(DEFAULT_SHARE * len(records)), MOST_BY_DEFAULT) if share is None else int(share * len(records))
        by_class = self._data.hold_out == "classes"
        names = (min(record.labels, default=record.image.name) for record in records) if by_class else records.names
        hashes = np.fromiter((stable_hash("held out", name) for name in names), np.int64, len(records))
        held = np.zeros(len(records), dtype=bool)
        held[hashes.argsort(kind="stable")[:count]] = True
        if by_class or not self._data.needs.images:
            held = np.isin(hashes, hashes[held])
        val = records.select(held)
        val.source = f"{records.source} (held out)"
        return records.select(~held), val

    def _listing(self, split: str) -> Listing:
        if split == "val" and "val_dataset" in self._datasets:
            listing = dataset.read(self._datasets["val_dataset"], "val_dataset", self._data)
        elif split == "val" and self._data.val is not None:
            listing = only_part(open_source(self._data.val, self._data, "data.val"), "val")()
        elif split == "test" and self._data.test is not None:
            listing = only_part(open_source(self._data.test, self._data, "data.test"), "test")()
        elif split in self._parts:
            listing = self._parts.pop(split)()  # Popped, since it may hold a whole parsed file.
        else:
            raise InputError(f"{self._data.train or self._data.root} has no training split.")
        return listing.with_labels() if self._labels and listing.with_labels else listing

    def _index(self, split: str) -> Records:
        reads_images = self._data.needs.images
        records = self._listing(split).records(reads_images)
        if not records:
            raise lists_nothing(records.source, self._data.needs)
        tried = [records.image(row) for row in range(0, len(records), -(-len(records) // _TRIED))]
        if reads_images and not any(map(StoredImage.exists, tried)):
            raise InputError(
                f"The images of {records.source} are not where it says: {tried[0]} is missing, like all "
                f"{len(tried)} that were tried. Set data.images to the folder that its paths start from."
            )
        return records


class Shots:
    """A few-shot split of a validation set: the first few images of each class are labelled, and the rest scored."""

    def __init__(self, records: Records, shots: int) -> None:
        records = records.select(records.label_counts() > 0)
        if records.multi_label or not records:
            raise InputError(f"probe.shots needs one label for each image of {records.source}. Set it to null.")
        rows, starts = records.by_class()
        labelled = np.zeros(len(records), dtype=bool)
        labelled[rows] = np.arange(len(rows)) - np.repeat(starts[:-1], np.diff(starts)) < shots
        if labelled.all():
            raise InputError(f"No class of {records.source} has more than probe.shots, {shots}, images. Lower it.")
        self.train, self.val = records.select(labelled), records.select(~labelled)

    def warn_of_overlap(self, warn: Callable[[str], None]) -> None:
        """The two parts never share an image, so there is nothing to say."""


def lists_nothing(source: str, needs: Needs) -> InputError:
    return InputError(f"{source} lists no {'image' if needs.images else 'text'}.{manifest_hint(source)}")


def manifest_hint(source: str) -> str:
    """A hint for someone who named a folder and meant the manifest in it."""
    found = sorted(path for suffix in SUFFIXES for path in Path(source).glob(f"*{suffix}"))
    return f" Did you mean --data.train {found[0]}?" if found else ""


def _identity(records: Records, row: int) -> object:
    image, captions, _ = records[row]
    if isinstance(image.container, StorePath):
        return hashlib.sha256(image.read()).digest()
    # Names repeat across shards.
    return Path(str(image)).resolve() if image.size < 0 else (image.name, image.size, *captions)
