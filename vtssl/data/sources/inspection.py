"""Reads every row and decodes every image of a source, and notes what is wrong and where."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from vtssl.console import track
from vtssl.data.images.decoding import BadImage, StoredImage, decode
from vtssl.data.records import Strings
from vtssl.data.sources.listing import Listing
from vtssl.seeds import stable_hash
from vtssl.threads import in_threads


class Problem(NamedTuple):
    kind: str
    file: str
    row: str
    image: str
    message: str


class Inspection:
    """Collects counts and problems over all the splits, so that an image that is in two of them is found."""

    def __init__(self) -> None:
        self.counts: dict[str, dict[str, int]] = {}
        self.problems: list[Problem] = []
        self.captions = Strings()
        self.classes: dict[str, None] = {}
        self._first_seen: dict[bytes, tuple[str, str]] = {}

    def add(self, split: str, listing: Listing) -> None:
        captions_before = len(self.captions)
        self.classes |= dict.fromkeys(listing.classes)
        places = self._check_rows(listing)
        self.counts[split] = {"images": len(places), "captions": len(self.captions) - captions_before}
        checked = track(in_threads(_digest, places, ahead=16), f"Reading {split} images", len(places))
        for digest, (image, place) in zip(checked, places.items(), strict=True):
            for kind, message in self._check_image(image, digest, split, place):
                self.problems.append(Problem(kind, listing.source, place, image.name, message))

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

    def _check_image(
        self, image: StoredImage, digest: bytes | BadImage, split: str, place: str
    ) -> Iterator[tuple[str, str]]:
        if isinstance(digest, BadImage):
            yield "broken_image" if image.exists() else "missing_image", f"The image {image} {digest.reason}."
        elif digest in self._first_seen:
            first_split, first = self._first_seen[digest]
            kind = "duplicate_image" if first_split == split else "in_both_splits"
            yield kind, f"{image.name} has the same bytes as the {first_split} set's {first}."
        else:
            self._first_seen[digest] = split, image.name if place == image.name else f"{image.name}, {place}"


def _digest(image: StoredImage) -> bytes | BadImage:
    try:
        decode(image)
    except BadImage as error:
        return error
    return hashlib.sha256(image.read()).digest()[:16]
