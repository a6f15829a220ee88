"""Reads every row and decodes every image of a source, and notes what is wrong and where."""

from typing import NamedTuple

import numpy as np

from vtssl.console import track
from vtssl.data.images.decoding import BadImage, StoredImage, held
from vtssl.data.images.twins import SKETCH, sketch
from vtssl.data.records import Record, Records, Strings
from vtssl.data.sources.copies import pictures_of
from vtssl.data.sources.digests import digest_of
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

    def add(self, split: str, listing: Listing) -> None:
        captions_before = len(self.captions)
        self.classes |= dict.fromkeys(listing.classes)
        places = self._check_rows(listing)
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
        for own, first in zip(images, map(images.__getitem__, records.first_copies()), strict=True):
            if own is not first:
                how = "has the same bytes as" if own.digest == first.digest else "is the same picture as"
                other = first.image.name + ("" if first.place == first.image.name else f", {first.place}")
                kind = "duplicate_image" if own.split == first.split else "in_both_splits"
                message = f"{own.image.name} {how} the {first.split} set's {other}."
                self.problems.append(Problem(kind, own.source, own.place, own.image.name, message))

    def add_texts(self, split: str, listing: Listing) -> None:
        """Checks a split whose images, if it has any, are not needed."""
        before, documents = len(self.captions), set()
        self.classes |= dict.fromkeys(listing.classes)
        for place, (image, captions, labels) in listing.checked_rows(reads_images=False):
            self.classes |= dict.fromkeys(sorted(labels))
            documents.add(stable_hash(*image))
            if not (sentences := list(filter(None, map(str.strip, captions)))):
                self.problems.append(Problem("empty_text", listing.source, place, "", "There is no text."))
            for sentence in sentences:
                self.captions.append(sentence)
        self.counts[split] = {"documents": len(documents), "sentences": len(self.captions) - before}

    def _check_rows(self, listing: Listing) -> dict[StoredImage, str]:
        """Checks the captions, and returns the place of each image's first row."""
        places: dict[StoredImage, str] = {}
        pairs: dict[int, str] = {}
        uncaptioned = []
        for place, (image, captions, labels) in listing.checked_rows():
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
        return places


def _checked(image: StoredImage) -> tuple[int, bytes] | BadImage:
    try:
        return digest_of((file := held(image)).data), sketch(file)
    except BadImage as error:
        return error
