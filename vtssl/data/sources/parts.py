"""Choosing among the splits of a source that is itself named as one split."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from vtssl.data.sources.listing import Listing, Request, SplitReaders
from vtssl.errors import InputError

Opener = Callable[[Request], SplitReaders]


def only_part(parts: SplitReaders, wanted: str, source: object, data: Request) -> Callable[[], Listing]:
    """The reader of the split `wanted`, for a source that was named as that split. Failing that, its only other."""
    if wanted in parts:
        return parts[wanted]
    if wanted == "test" and len(parts) != 1:
        raise InputError(f"{source} has no test part. Name the part that you mean as data.test.")
    if others := [split for split in parts if split != "test"] or (wanted == "test" and list(parts)):
        if len(parts) > 1:
            raise InputError(f"{source} has the parts {' and '.join(parts)}, but no {wanted}. Name a source that has.")
        return parts[others[0]]
    if wanted == "train" or not parts:
        raise InputError(f"{source} has neither a train nor a val part.")
    data.warn_once(f"{source} is a test set, and is used for validation. Figures on it may then have chosen the model.")
    return parts["test"]


def joined(parts: Mapping[str, tuple[object, Opener]], data: Request) -> SplitReaders:
    """The splits of a source that has a folder or files for each. Those for training may be divided further."""

    def reader(split: str) -> Callable[[], Listing]:
        source, opener = parts[split]
        return lambda: only_part(opener(replace(data, is_for_training=False)), split, source, data)()

    readers: SplitReaders = {split: reader(split) for split in parts}
    if "train" in parts and data.finds_splits:
        source, opener = parts["train"]
        inner = opener(data)
        for split in inner.keys() & readers.keys() - {"train"}:
            data.warn_once(f"The {split} rows of {source} are left out, since {parts[split][0]} is that split.")
        readers = inner | readers | {"train": only_part(inner, "train", source, data)}
    return readers
