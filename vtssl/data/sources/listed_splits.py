"""From the `data` settings to the splits as their files list them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Records
from vtssl.data.sources.copies import pictures_of
from vtssl.data.sources.digests import image_digests, sketches_of, text_digests
from vtssl.data.sources.formats import PUBLISHED_SIZES, has_official_layout, open_root, open_source
from vtssl.data.sources.grouping import find_groups
from vtssl.data.sources.hints import hint_for
from vtssl.data.sources.listing import AlsoVal, Listing, Request, SplitReaders
from vtssl.data.sources.marks import marked_keys, without_marked
from vtssl.data.sources.parts import only_part
from vtssl.data.sources.readers import dataset
from vtssl.data.sources.shards.catalogue import Catalogue, catalogues, is_url
from vtssl.data.sources.unpaired import with_images_only
from vtssl.errors import InputError
from vtssl.registry import Needs
from vtssl.settings.sections import Source

_TRIED = 50


class ListedSplits:
    """The splits of a source, with nothing held out or left out. Each is read when it is first asked for.

    `labels` asks for labels even if they cost extra to read, as COCO's do, and for the other columns.
    `datasets` holds the splits that were given in Python, under the names of their arguments: dataset and val_dataset.
    """

    def __init__(self, data: Source, needs: Needs, labels: bool, datasets: Mapping[str, Any]) -> None:
        self._data = Request.of(data, needs, wants_fields=labels)
        self._labels = labels or needs.labels
        self._datasets = datasets
        self._listed: dict[str, Records | InputError] = {}
        self.loose_texts: list[str] = []
        """Those of the training rows that name no image, once that split has been read."""

    @cached_property
    def stream(self) -> Catalogue | None:
        """The training shards, if they are behind URLs."""
        # Records are drawn by class or by sentence through an index, so for those the shards are downloaded.
        needs = self._data.needs
        if self._data.train and is_url(self._data.train) and needs.images and not needs.labels:
            if self._data.leave_out or self._data.unpaired:
                key = "data.leave_out" if self._data.leave_out else "data.unpaired"
                raise InputError(f"{key} does not work on streamed shards. Download them, or unset it.")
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

    def is_published(self, split: str) -> bool:
        """Whether a split is that of COCO, Omniglot or CIFAR-10, which stays as it is even if it shares images."""
        return self._is_of_official_layout(split) and all(map(self._may_be_published, (split, "train")))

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

    def _may_be_published(self, split: str) -> bool:
        with suppress(InputError):  # Often only the validation images have been downloaded.
            return _has_published_size(split, self.listed(split))
        return True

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
        listing = listing.with_labels() if self._labels and listing.with_labels else listing
        if data.needs.unpaired:
            listing = with_images_only(listing, self.loose_texts if split == "train" else [])
        return without_marked(listing, self._marked, self._data.warn_once if split == "train" else None)

    @cached_property
    def _marked(self) -> set[str]:
        return marked_keys(Path(self._data.leave_out)) if self._data.leave_out else set()

    def _index(self, split: str) -> Records:
        return self.indexed(split, self._listing(split))

    def indexed(self, split: str, listing: Listing) -> Records:
        """The records of one of the `listings`, with their copies and groups."""
        reads_images = self._data.needs.images
        records = listing.records(reads_images)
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
        find_groups(records, by_captions=bool(self._data.group_column) and reads_images and not is_as_published)
        return records


def _has_published_size(split: str, records: Records) -> bool:
    return len(records) in PUBLISHED_SIZES["train" if split == "train" else "held_out"]


def lists_nothing(source: str, needs: Needs) -> InputError:
    return InputError(f"{source} lists no {'image' if needs.images else 'text'}.{hint_for(source)}")
