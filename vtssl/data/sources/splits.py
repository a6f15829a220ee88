"""From the `data` settings to the records of each split."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Records
from vtssl.data.sources.copies import pictures_of, shared
from vtssl.data.sources.digests import image_digests, sketches_of, text_digests
from vtssl.data.sources.earlier_splits import earlier_training_sets
from vtssl.data.sources.formats import PUBLISHED_SIZES, has_official_layout, open_root, open_source
from vtssl.data.sources.hints import hint_for
from vtssl.data.sources.holding_out import held_out
from vtssl.data.sources.listing import AlsoVal, Listing, Request, SplitReaders
from vtssl.data.sources.parts import only_part
from vtssl.data.sources.readers import dataset
from vtssl.data.sources.shards.catalogue import Catalogue, catalogues, is_url
from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.errors import InputError, TooFewLeft
from vtssl.registry import Needs
from vtssl.settings.sections import Source

_TRIED = 50
# A split may lose images that were trained on as long as it keeps so many, or half of what it had.
_FEWEST_LEFT = 10


class Scored(NamedTuple):
    """The records of a split that may be scored."""

    records: Records
    left_out: int
    """How many more it has, which the model has trained on."""
    trained_on: int
    """How many of `records` the model has trained on, which only data.allow_overlap permits."""


class Splits:
    """The training, validation and test records of a source. Each split is read when it is first asked for.

    `labels` asks for labels even if they cost extra to read, as COCO's do. `datasets` holds the splits that were
    given in Python, under the names of their arguments: dataset and val_dataset.

    An example that is in two splits leaves the training set. If the model has `trained_on` it, that is too late: it is
    then never held out, and `scored` leaves it out of the other split.
    """

    def __init__(
        self,
        data: Source,
        needs: Needs = Request.needs,
        labels: bool = False,
        datasets: Mapping[str, Any] = {},
        trained_on: TrainedOn = NOTHING,
    ) -> None:
        self._data = Request.of(data, needs)
        self._labels = labels or needs.labels
        self._datasets, self.trained_on = datasets, trained_on
        self._unit = "images" if needs.images else "texts"
        self._listed: dict[str, Records | InputError] = {}

    @cached_property
    def train(self) -> Records:
        """It is empty if all of it is in the other splits too."""
        listed = self.listed("train")
        keep = np.ones(len(listed), dtype=bool) if self._has_own_val else ~self._is_held_out
        for name, other in () if self._data.allow_overlap else self._others():
            if (leaving := keep & shared(other, listed)[1] & ~self._is_trained_on).any():
                first = leaving.argmax()
                example = listed.names[first] if self._data.needs.images else repr(listed.text(first)[:60])
                self._data.warn_once(
                    f"{leaving.sum()} training {self._unit}, such as {example}, are {name} {self._unit} too. "
                    "They are left out of the training set."
                )
                keep &= ~leaving
        return listed.select(keep)

    @cached_property
    def val(self) -> Records | None:
        if self._has_own_val:
            return self.listed("val")
        if self.stream:  # Holding images out of a stream would take a pass over all of it.
            return None
        listed = self.listed("train")
        if _are_too_few(self._is_held_out.sum(), self._would_be_held_out.sum()):
            raise TooFewLeft(
                f"The model has trained on {self._is_trained_on.sum()} of the {len(listed)} {self._unit} of "
                f"{listed.source}, which leaves too few to hold out. Name others with --data.val, or train with "
                "--data.val_share 0, which validates nothing."
            )
        return self._held_out or None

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
        return self.listed("test")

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
    def has_test(self) -> bool:
        """Whether there is a test set that is not the validation set of a published layout."""
        return self._data.test is not None or "test" in self._listed or (self.has_train and "test" in self._names)

    def listings(self) -> dict[str, Listing]:
        """The splits as their files list them, with nothing held out."""
        present = {"train": True, "val": self._has_own_val, "test": self.has_test}
        return {split: self._listing(split) for split in filter(present.get, present)}

    def check_training_set(self) -> None:
        if not self.train:
            raise InputError(
                f"All of {self.train.source} is in the validation or the test set too, so nothing is left to train on. "
                "Name other data for those, or pass --data.allow_overlap true."
            )

    def listed(self, split: str) -> Records:
        """A split as its files list it."""
        if split not in self._listed:
            try:
                self._listed[split] = self._index(split)
            except InputError as error:
                self._listed[split] = error
        if isinstance(found := self._listed[split], InputError):
            raise found
        return found

    def describe(self) -> dict[str, Any]:
        """How to read the source again, and the identity of each split that has been read from files so far."""
        given = {"train": "dataset", "val": "val_dataset"}
        read = {split: own for split, own in self._listed.items() if given.get(split) not in self._datasets}
        return {
            "settings": {setting.name: getattr(self._data, setting.name) for setting in fields(Source)},
            "needs": list(self._data.needs),
            "splits": {split: own.identity() for split, own in sorted(read.items()) if isinstance(own, Records)},
        }

    def is_remote(self, split: str) -> bool:
        return is_url({"val": self._data.val, "test": self._data.test}.get(split) or self._data.train or "")

    def scored(self, split: str) -> Scored | None:
        """The validation or the test set without what the model has trained on."""
        if (records := self.test if split == "test" else self.val) is None:
            return None
        is_trained_on = self._trained_on_among(records, self.is_published(split))
        is_share = split == "val" and not self._has_own_val
        not_held_out = max(0, int(self._would_be_held_out.sum()) - len(records)) if is_share else 0
        if not (count := int(is_trained_on.sum())) or self._data.allow_overlap:
            return Scored(records, not_held_out, count)
        if _are_too_few(len(records) - count, len(records)):
            raise TooFewLeft(
                f"The model has trained on {count} of the {len(records)} {self._unit} of {records.source}, which "
                f"leaves too few to score. Name others with --data.{split}. To score them all the same, pass "
                "--data.allow_overlap true."
            )
        self._data.warn_once(f"The model has trained on {count} {self._unit} of {records.source}. They are left out.")
        return Scored(records.select(~is_trained_on), count + not_held_out, 0)

    def also_in_validation(self, test: Records) -> int:
        """How many test examples are validation examples too, and so may have helped to choose the model."""
        with suppress(InputError):  # The test set can be scored where the other data is gone.
            if (self.has_train or self._names_val) and not self.is_published("test") and self.val:
                return int(shared(test, self.val)[0].sum())
        return 0

    def held_back(self) -> set[int]:
        """The digests that a stream must pass over, since they are of the other splits."""
        others = () if self._data.allow_overlap else self._others()
        return {digest for _, records in others for digest in records.digests.tolist() if digest}

    def earlier_training_sets(self) -> Iterator[Records]:
        return earlier_training_sets(self.listed("train"), self._data, holds_out=not self._has_own_val)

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
    def _has_official_layout(self) -> bool:
        return "dataset" not in self._datasets and has_official_layout(self._data)

    def _is_of_official_layout(self, split: str) -> bool:
        is_own = self._data.test is None if split == "test" else not self._names_val and self._has_own_val
        return self._has_official_layout and is_own

    def is_published(self, split: str) -> bool:
        """Whether a split is that of COCO, Omniglot or CIFAR-10, which stays as it is even if it shares images."""
        return self._is_of_official_layout(split) and all(map(self._may_be_published, (split, "train")))

    def _may_be_published(self, split: str) -> bool:
        with suppress(InputError):  # Often only the validation images have been downloaded.
            return _has_published_size(split, self.listed(split))
        return True

    @cached_property
    def _is_trained_on(self) -> np.ndarray:
        """A mask of the listed training records."""
        listed = self.listed("train")
        return listed.with_copies(self.trained_on.has(listed) | self.trained_on.resembles(listed, listed.digests))

    def _trained_on_among(self, records: Records, is_published: bool) -> np.ndarray:
        found, at_hand = self.trained_on.has(records), np.zeros(0, dtype=np.int64)
        if self.trained_on.count and self.has_train and not self.is_remote("train"):
            with suppress(InputError):  # The sketches stand in for training images that are gone.
                at_hand = (listed := self.listed("train")).digests
                if is_published:
                    found &= ~np.isin(records.digests, at_hand)
                else:
                    found |= shared(records, listed.select(self.trained_on.has(listed)))[0]
        return records.with_copies(found | self.trained_on.resembles(records, at_hand))

    @cached_property
    def _would_be_held_out(self) -> np.ndarray:
        listed = self.listed("train")
        return held_out(listed, self._data, listed.first_copies())

    @cached_property
    def _is_held_out(self) -> np.ndarray:
        """Only what has validated before takes the place of what was trained on. New images are there to train on."""
        listed, plain = self.listed("train"), self._would_be_held_out
        if self._data.hold_out == "classes" or not (plain & self._is_trained_on).any():
            return plain
        free = (plain | listed.with_copies(np.isin(listed.digests, self.trained_on.validated))) & ~self._is_trained_on
        unseen = held_out(listed, self._data, listed.first_copies(), barred=~free)
        if not _are_too_few(unseen.sum(), plain.sum()):
            return unseen
        if self._data.allow_overlap:
            return plain
        # New images make up the fewest that can be scored, as long as half of them remain.
        fewest = min(_FEWEST_LEFT, plain.sum())
        few = replace(self._data, val_share=(fewest + 0.5) / len(listed))
        has_enough = (~self._is_trained_on).sum() >= 2 * fewest
        return held_out(listed, few, listed.first_copies(), self._is_trained_on) if has_enough else unseen

    @cached_property
    def _held_out(self) -> Records:
        val = copy.copy(self.listed("train").select(self._is_held_out))
        val.source = f"{val.source} (held out)"
        return val

    def _others(self) -> Iterator[tuple[str, Records]]:
        """The splits whose copies must leave the training set. One that is not there cannot stop training."""
        if self._has_own_val and not self.is_published("val"):
            with suppress(InputError):  # Whoever needs it says why.
                yield "validation", self.listed("val")
        elif not self._has_own_val and not self.stream:
            yield "validation", self._held_out
        # The test set is not worth a download, since `scored` still leaves out what was trained on.
        if self.has_test and not self.is_published("test") and not self.is_remote("test"):
            try:
                yield "test", self.test
            except InputError as error:
                self._data.warn_once(f"The test set cannot be read. {error}")

    def _listing(self, split: str) -> Listing:
        named = {"val": self._data.val, "test": self._data.test}.get(split)
        data = replace(self._data, is_for_training=False)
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
        records.digests = image_digests(records) if reads_images else text_digests(records)
        records.sketches = sketches_of(records) if reads_images else records.sketches
        is_as_published = _has_published_size(split, records) and self._is_of_official_layout(split)
        records.pictures = records.digests if is_as_published or not reads_images else pictures_of(records)
        return records


class Shots:
    """A few-shot split of a validation set: the first few images of each class are labelled, and the rest scored."""

    def __init__(self, records: Records, shots: int, without_copies: bool = True) -> None:
        records = records.select(records.label_counts() > 0)
        if records.multi_label or not records:
            raise InputError(f"probe.shots needs one label for each image of {records.source}. Set it to null.")
        rows, starts = records.by_class()
        labelled = np.zeros(len(records), dtype=bool)
        labelled[rows] = np.arange(len(rows)) - np.repeat(starts[:-1], np.diff(starts)) < shots
        # A copy of a labelled image would be classified by itself.
        scored = ~records.with_copies(labelled) if without_copies else ~labelled
        if not scored.any():
            raise InputError(f"No class of {records.source} has more than probe.shots, {shots}, images. Lower it.")
        self.train, self.val = records.select(labelled), records.select(scored)


def _has_published_size(split: str, records: Records) -> bool:
    return len(records) in PUBLISHED_SIZES["train" if split == "train" else "held_out"]


def _are_too_few(left: int, whole: int) -> bool:
    return left < min(_FEWEST_LEFT, whole / 2)


def lists_nothing(source: str, needs: Needs) -> InputError:
    return InputError(f"{source} lists no {'image' if needs.images else 'text'}.{hint_for(source)}")
