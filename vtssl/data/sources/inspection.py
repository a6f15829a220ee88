"""Reads every row and decodes every image of a source, and notes what is wrong and where."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vtssl.console import track
from vtssl.data.images.decoding import BadImage, StoredImage, held
from vtssl.data.images.twins import SKETCH, sketch
from vtssl.data.records import Record, Records, Row, Strings
from vtssl.data.sources.copies import pictures_of
from vtssl.data.sources.digests import digest_of
from vtssl.data.sources.grouping import find_groups
from vtssl.data.sources.listing import Listing
from vtssl.seeds import stable_hash
from vtssl.threads import in_threads


class Problem(NamedTuple):
    kind: str
    file: str
    row: str
    image: str
    message: str


class _Readable(NamedTuple):
    image: StoredImage
    split: str
    source: str
    place: str
    digest: int
    sketch: bytes


class Inspection:
    """Collects counts and problems over all the splits, so that an image that is in two of them is found."""

    def __init__(self) -> None:
        self.counts: dict[str, dict[str, int]] = {}
        self.problems: list[Problem] = []
        self.captions = Strings()
        self.classes: dict[str, None] = {}
        self._readable: list[_Readable] = []
        self._splits: dict[str, Records] = {}
        self._pictures: dict[tuple[str, StoredImage], tuple[int, str]] = {}

    def add(self, split: str, listing: Listing) -> None:
        captions_before = len(self.captions)
        self.classes |= dict.fromkeys(listing.classes)
        places = dict[StoredImage, str]()
        self._splits[split] = Records(listing.source, self._checked_rows(listing, places)).merged()
        self.counts[split] = {"images": len(places), "captions": len(self.captions) - captions_before}
        checked = track(in_threads(_checked, places, ahead=16), f"Reading {split} images", len(places))
        for found, (image, place) in zip(checked, places.items(), strict=True):
            if isinstance(found, BadImage):
                kind = "broken_image" if image.exists() else "missing_image"
                message = f"The image {image} {found.reason}."
                self.problems.append(Problem(kind, listing.source, place, image.name, message))
            else:
                self._readable.append(_Readable(image, split, listing.source, place, *found))

    def find_copies(self) -> None:
        """Once all the splits have been added."""
        images = self._readable
        records = Records("", (Record(own.image) for own in images))
        records.digests = np.array([own.digest for own in images], dtype=np.int64)
        records.sketches = np.frombuffer(b"".join(own.sketch for own in images), np.uint8).reshape(-1, SKETCH)
        records.pictures = pictures_of(records)
        self._pictures = {
            (own.split, own.image): (int(n), own.place) for own, n in zip(images, records.pictures, strict=True)
        }
        for own, first in zip(images, map(images.__getitem__, records.first_copies()), strict=True):
            if own is not first:
                how = "has the same bytes as" if own.digest == first.digest else "is the same picture as"
                other = first.image.name + ("" if first.place == first.image.name else f", {first.place}")
                kind = "duplicate_image" if own.split == first.split else "in_both_splits"
                message = f"{own.image.name} {how} the {first.split} set's {other}."
                self.problems.append(Problem(kind, own.source, own.place, own.image.name, message))

    def count_groups(self, by_captions: bool) -> int:
        """The groups of each split, added up. An image that is in none is one. Call it after `find_copies`."""
        total, earlier = 0, dict[str, Records]()
        for split, records in self._splits.items():
            own = [self._pictures.get((split, records.image(row)), (0, "")) for row in range(len(records))]
            # An image that cannot be read is still a member of its group.
            records.pictures = np.array([picture or 1 + row for row, (picture, _) in enumerate(own)], np.int64)
            find_groups(records, by_captions)
            total += len(np.unique(records.first_in_group()))
            for name, other in earlier.items():
                for row in np.flatnonzero(records.sharing_ids(other)).tolist():
                    message = f"{records.names[row]} is of a product or group that the {name} set has too."
                    self.problems.append(
                        Problem("in_both_splits", records.source, own[row][1], records.names[row], message)
                    )
            earlier[split] = records
        return total

    def add_texts(self, split: str, listing: Listing) -> None:
        """Checks a split whose images, if it has any, are not needed."""
        before, documents = len(self.captions), set()
        self.classes |= dict.fromkeys(listing.classes)
        for place, (image, captions, labels), *_ in listing.checked_rows(reads_images=False):
            self.classes |= dict.fromkeys(sorted(labels))
            documents.add(stable_hash(*image))
            if not (sentences := list(filter(None, map(str.strip, captions)))):
                self.problems.append(Problem("empty_text", listing.source, place, "", "There is no text."))
            for sentence in sentences:
                self.captions.append(sentence)
        self.counts[split] = {"documents": len(documents), "sentences": len(self.captions) - before}

    def _checked_rows(self, listing: Listing, places: dict[StoredImage, str]) -> Iterator[Row]:
        """Checks the captions, and notes the place of each image's first row."""
        pairs: dict[int, str] = {}
        uncaptioned = []
        for row in listing.checked_rows():
            yield row
            place, (image, captions, labels), *_ = row
            self.classes |= dict.fromkeys(sorted(labels))
            places.setdefault(image, place)
            where = (listing.source, place, image.name)
            if not captions:
                uncaptioned.append(Problem("empty_caption", *where, f"{image.name} has no caption."))
            for caption in map(str.strip, captions):
                self.captions.append(caption)
                if not caption:
                    self.problems.append(Problem("empty_caption", *where, f"A caption of {image.name} is empty."))
                elif (pair := stable_hash(*image, caption)) in pairs:
                    message = f"{image.name} has the caption {caption[:60]!r} already, in {pairs[pair]}."
                    self.problems.append(Problem("duplicate_caption", *where, message))
                else:
                    pairs[pair] = place
        # Class folders have no captions, and lack nothing.
        self.problems += uncaptioned if pairs else []


def _checked(image: StoredImage) -> tuple[int, bytes] | BadImage:
    try:
        return digest_of((file := held(image)).data), sketch(file)
    except BadImage as error:
        return error
