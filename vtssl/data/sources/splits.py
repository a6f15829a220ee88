"""From the `data` settings to the records of each split."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Records, Warn
from vtssl.data.sources.copies import digests_of
from vtssl.data.sources.formats import open_root, open_source
from vtssl.data.sources.hints import hint_for
from vtssl.data.sources.holding_out import held_out
from vtssl.data.sources.listing import AlsoVal, Listing, Request, SplitReaders
from vtssl.data.sources.overlap import overlap
from vtssl.data.sources.parts import only_part
from vtssl.data.sources.readers import dataset
from vtssl.data.sources.shards.catalogue import Catalogue, catalogues, is_url
from vtssl.errors import InputError
from vtssl.settings.sections import Source
from vtssl.tables import Needs

_TRIED = 50


class Splits:
    """The training, validation and test records of a source. Each split is read when it is first asked for.

    `labels` asks for labels even if they cost extra to read, as COCO's do. `datasets` holds the splits that were
    given in Python, under the names of their arguments: dataset and val_dataset.
    """

    def __init__(
        self, data: Source, needs: Needs = Request.needs, labels: bool = False, datasets: Mapping[str, Any] = {}
    ) -> None:
        self._data = Request.of(data, needs)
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
            if not (self.has_train and "test" in self._parts):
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
            return catalogues(self._data.train, self._data).get("train")
        return None

    @property
    def has_train(self) -> bool:
        return "dataset" in self._datasets or self._data.train is not None or self._data.root is not None

    @property
    def is_held_out(self) -> bool:
        return not self._has_own_val

    @property
    def has_test(self) -> bool:
        """Whether there is a test set that is not the validation set of a published layout."""
        return self._data.test is not None or "test" in vars(self) or (self.has_train and "test" in self._names)

    def listings(self) -> dict[str, Listing]:
        """The splits as their files list them, with nothing held out."""
        present = {"train": True, "val": self._has_own_val, "test": self.has_test}
        return {split: self._listing(split) for split in filter(present.get, present)}

    def warn_of_overlap(self, warn: Warn) -> None:
        if self.val and (shared := overlap(self.val, "validation", self.train, "training", self._data.needs.images)):
            warn(shared)

    def warn_before_training(self, warn: Warn) -> None:
        self.warn_of_overlap(warn)
        self.warn_if_outdated(warn)
        # Nothing that is wrong with the test set may stop training, and it is not worth a download.
        if self.has_test and not is_url(self._data.test or self._data.train or ""):
            try:
                self.warn_of_test_overlap(warn)
            except InputError as error:
                warn(f"The test set cannot be read. {error}")

    def warn_of_test_overlap(self, warn: Warn) -> None:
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
            if other and (shared := overlap(test, "test", other, name, self._data.needs.images)):
                warn(shared)

    def warn_if_outdated(self, warn: Warn) -> None:
        """Says where data.version 1 reads or splits this source wrongly."""
        if self._data.version > 1 or self.stream or not self.has_train:
            return
        now = Splits(replace(self._data, version=2), self._data.needs, self._labels, self._datasets)
        try:
            pairs = [(self.train, now.train), (self.val, now.val)]
            differs = any((old and old.fingerprint()) != (new and new.fingerprint()) for old, new in pairs)
            has_copies = len(np.unique(now.train.first_copies())) < len(now.train)
            sizes = {"training": now.train, "validation": now.val, "test": now.test if now.has_test else None}
            today = "finds " + ", ".join(f"{len(records)} {name}" for name, records in sizes.items() if records)
            today += " examples, and keeps copies of an image together"
        except InputError as error:
            differs, has_copies, today = True, False, f"refuses it: {str(error).rstrip('.')}"
        if differs or has_copies:
            warn(
                f"This run keeps its split of {self.train.source}, with {len(self.train)} training examples, which is "
                f"now known to be wrong, so its results may look better than they are. "
                f"With --data.version 2, as in a new run, vtssl {today}."
            )

    @cached_property
    def _parts(self) -> SplitReaders:
        if "dataset" in self._datasets:
            return dataset.read(self._datasets["dataset"], "dataset", self._data)
        if self._data.train is not None:
            return open_source(self._data.train, self._data, "data.train")
        if self._data.root is None:
            raise InputError("There is no data to read. Set --data.train or --data.root.")
        return open_root(Path(self._data.root), self._data)

    @property
    def _names(self) -> list[str]:
        return [split for split, read in self._parts.items() if not isinstance(read, AlsoVal)]

    @property
    def _names_val(self) -> bool:
        return self._data.val is not None or "val_dataset" in self._datasets

    @cached_property
    def _has_own_val(self) -> bool:
        return self._names_val or ("val" in self._parts and not (self._data.val_share and not self.stream))

    @cached_property
    def _divided(self) -> tuple[Records, Records]:
        records = self._index("train")
        held = held_out(records, self._data)
        val = records.select(held)
        val.source = f"{records.source} (held out)"
        return records.select(~held), val

    def _listing(self, split: str) -> Listing:
        named = {"val": self._data.val, "test": self._data.test}.get(split)
        # Version 1 had no data.test, so no run depends on how that was read.
        data = replace(self._data, version=2 if split == "test" else self._data.version, is_for_training=False)
        if self._labels and self.has_train:
            with suppress(InputError):  # Only labels that are in doubt need it, and it may be gone.
                _ = self._parts  # Opened first, so that a cell of labels is read as it is there.
        if split == "val" and "val_dataset" in self._datasets:
            parts = dataset.read(self._datasets["val_dataset"], "val_dataset", data)
            listing = only_part(parts, split, "val_dataset", data)()
        elif named is not None:
            listing = only_part(open_source(named, data, f"data.{split}"), split, named, data)()
        elif split in self._parts:
            listing = self._parts.pop(split)()  # Popped, since it may hold a whole parsed file.
        else:
            raise InputError(
                f"{data.train or data.root or 'dataset'} has no training split, only {' and '.join(self._names)}. "
                "To train on that, name its own folder or files, or pass --data.split_column null."
            )
        return listing.with_labels() if self._labels and listing.with_labels else listing

    def _index(self, split: str) -> Records:
        reads_images = self._data.needs.images
        records = self._listing(split).records(reads_images)
        if not records:
            raise lists_nothing(records.source, self._data.needs)
        tried = [records.image(row) for row in range(0, len(records), -(-len(records) // _TRIED))]
        if reads_images and not any(map(StoredImage.exists, tried)):
            remedy = f"data.images is {self._data.images}, but must be" if self._data.images else "Set data.images to"
            raise InputError(
                f"The images of {records.source} are not where it says: {tried[0]} is missing, like all "
                f"{len(tried)} that were tried. {remedy} the folder that its paths start from."
            )
        if reads_images and self._data.version > 1:
            records.digests = digests_of(records)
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

    def warn_of_overlap(self, warn: Warn) -> None:
        """The two parts never share an image, so there is nothing to say."""


def lists_nothing(source: str, needs: Needs) -> InputError:
    return InputError(f"{source} lists no {'image' if needs.images else 'text'}.{hint_for(source)}")
