"""Which records train, validate and test, so that none is scored after it was trained on."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from vtssl.data.records import Records, Row
from vtssl.data.sources.copies import shared
from vtssl.data.sources.earlier_splits import earlier_training_sets
from vtssl.data.sources.holding_out import held_out
from vtssl.data.sources.listed_splits import ListedSplits
from vtssl.data.sources.listing import AlsoVal, Listing, Request
from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.data.sources.unpaired import unpaired_rows, with_images_only
from vtssl.errors import InputError, TooFewLeft
from vtssl.registry import Needs
from vtssl.settings.sections import Source

# A split may lose images that were trained on as long as it keeps so many, or half of what it had.
_FEWEST_LEFT = 10
_IN_A_GROUP = "are of a product or group that the {} set has too (see data.group_column)"


class Scored(NamedTuple):
    """The records of a split that may be scored."""

    records: Records
    left_out: int
    """How many more it has, which the model has trained on."""
    trained_on: int
    """How many of `records` the model has trained on, which only data.allow_overlap permits."""


class Splits(ListedSplits):
    """The training, validation and test records of a source.

    An example that is in two splits leaves the training set, with its group. If the model has `trained_on` it, that is
    too late: it is then never held out, and `scored` leaves it out of the other split.
    """

    def __init__(
        self,
        data: Source,
        needs: Needs = Request.needs,
        labels: bool = False,
        datasets: Mapping[str, Any] = {},
        trained_on: TrainedOn = NOTHING,
    ) -> None:
        super().__init__(data, needs, labels, datasets)
        self.trained_on = trained_on
        self._unit = "images" if needs.images else "texts"

    @cached_property
    def train(self) -> Records:
        """It is empty if all of it is in the other splits too."""
        listed = self.listed("train")
        keep = np.ones(len(listed), dtype=bool) if self._has_own_val else ~self._is_held_out
        for name, other in () if self._data.allow_overlap else self._others():
            copies = shared(other, listed)[1]
            related = listed.with_copies(listed.sharing_ids(other) | listed.sharing_ids(listed.select(copies)))
            for found, why in ((copies, f"are {name} {self._unit} too"), (related, _IN_A_GROUP.format(name))):
                if (leaving := keep & found & ~self._is_trained_on).any():
                    first = leaving.argmax()
                    example = listed.names[first] if self._data.needs.images else repr(listed.text(first)[:60])
                    self._data.warn_once(
                        f"{leaving.sum()} training {self._unit}, such as {example}, {why}. "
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

    @property
    def holds_out(self) -> bool:
        """Whether the validation set is a share of the training data."""
        return not self._has_own_val

    def check_training_set(self) -> None:
        if not self.train:
            raise InputError(
                f"All of {self.train.source} is in the validation or the test set too, so nothing is left to train on. "
                "Name other data for those, or pass --data.allow_overlap true. If their ids are equal only by chance, "
                "pass --data.group_column null."
            )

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

    def with_unpaired(self) -> tuple[Records, list[str]]:
        """The training set with the images of data.unpaired, and the texts that have no image. None is held out."""
        records, texts = self.train, list(self.loose_texts)
        if self._data.unpaired:
            extra = with_images_only(
                Listing(self._data.unpaired, unpaired_rows(self._data.unpaired, self._data)), texts
            )
            if not (rows := list(extra.rows)) and len(texts) == len(self.loose_texts):
                raise InputError(f"data.unpaired is {self._data.unpaired}, which holds no image and no text.")
            if rows:
                own = (Row("", record) for record in records)
                records = self.indexed("train", Listing(records.source, chain(own, rows)))
                for other in () if self._data.allow_overlap else self._held_out_sets():
                    records = records.select(
                        ~records.with_copies(shared(other, records)[1] | records.sharing_ids(other))
                    )
        return records, texts

    def held_out_captions(self) -> set[str]:
        return {caption for records in self._held_out_sets() for caption in records.captions}

    def _held_out_sets(self) -> list[Records]:
        """The validation and the test set, even published ones, as far as they can be read."""
        others = [records for name, records in self._others() if name == "test"]
        with suppress(InputError):
            others += filter(None, [self.val])
        return others

    def earlier_training_sets(self) -> Iterator[Records]:
        return earlier_training_sets(self.listed("train"), self._data, holds_out=self.holds_out)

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
                    trained = listed.select(self.trained_on.has(listed))
                    found |= shared(records, trained)[0] | records.sharing_ids(trained)
        found = records.with_copies(found | self.trained_on.resembles(records, at_hand))
        return records.with_copies(found | records.sharing_ids(records.select(found)))

    @cached_property
    def _would_be_held_out(self) -> np.ndarray:
        listed = self.listed("train")
        return held_out(listed, self._data, listed.first_in_group())

    @cached_property
    def _is_held_out(self) -> np.ndarray:
        """Only what has validated before takes the place of what was trained on. New images are there to train on."""
        listed, plain = self.listed("train"), self._would_be_held_out
        if self._data.hold_out == "classes" or not (plain & self._is_trained_on).any():
            return plain
        free = (plain | listed.with_copies(np.isin(listed.digests, self.trained_on.validated))) & ~self._is_trained_on
        unseen = held_out(listed, self._data, listed.first_in_group(), barred=~free)
        if not _are_too_few(unseen.sum(), plain.sum()):
            return unseen
        if self._data.allow_overlap:
            return plain
        # New images make up the fewest that can be scored, as long as half of them remain.
        fewest = min(_FEWEST_LEFT, plain.sum())
        few = replace(self._data, val_share=(fewest + 0.5) / len(listed))
        has_enough = (~self._is_trained_on).sum() >= 2 * fewest
        return held_out(listed, few, listed.first_in_group(), self._is_trained_on) if has_enough else unseen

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


def _are_too_few(left: int, whole: int) -> bool:
    return left < min(_FEWEST_LEFT, whole / 2)
