"""The records that can make each kind of pair."""

from collections.abc import Callable

import numpy as np

from vtssl.data.records import Record, Records
from vtssl.data.sources.splits import manifest_hint
from vtssl.errors import InputError

Warn = Callable[[str], None]
Usable = Callable[[Records, Warn], Records]


def every(records: Records, warn: Warn) -> Records:
    return records


def captioned(records: Records, warn: Warn) -> Records:
    if not len(records.captions) and records.label_counts().any():
        warn(f"{records.source} has no captions, so its labels serve as captions.")
        named = (Record(image, [label.replace("_", " ") for label in labels], labels) for image, _, labels in records)
        records = Records(records.source, named, records.classes, records.multi_label)
    return _kept(records, records.caption_counts() > 0, "images", "a caption", warn)


def of_one_class(records: Records, warn: Warn) -> Records:
    if records.multi_label or not records.label_counts().any():
        raise InputError(
            f"data.pairs needs one label for each image, which {records.source} does not have. "
            "Sort the images into a folder for each class, or set --data.pairs two_views."
        )
    return _kept(records, records.label_counts() > 0, "images", "a label", warn)


def labelled(records: Records, warn: Warn) -> Records:
    if not records.classes:
        raise InputError(
            f"Fine-tuning needs labels, and {records.source} has none. "
            "Give each class a folder, or name the column of labels with data.label_column."
        )
    return _kept(records, records.answered(records.multi_label), "examples", "a label", warn)


def with_text(records: Records, warn: Warn) -> Records:
    return _kept(records, records.caption_counts() > 0, "records", "text", warn)


def labelled_texts(records: Records, warn: Warn) -> Records:
    return labelled(with_text(records, warn), warn)


def with_two_sentences(records: Records, warn: Warn) -> Records:
    """Or none, where there is no other document to take a wrong sentence from."""
    records = _kept(records, records.caption_counts() > 1, "documents", "a second sentence", warn)
    return records.select(np.full(len(records), len(records) > 1))


def explain_none(records: Records) -> InputError:
    """For records of which none is usable."""
    if len(records.captions):
        return InputError(f"{records.source} lacks two documents of two sentences. Set --data.pairs masked_tokens.")
    return InputError(
        f"No image of {records.source} has a caption.{manifest_hint(records.source)} "
        "If a manifest's captions are in a column with an unusual name, set data.caption_column."
    )


def _kept(records: Records, keep: np.ndarray, unit: str, lacking: str, warn: Warn) -> Records:
    if not keep.all():
        warn(f"{np.sum(~keep)} {unit} of {records.source} lack {lacking} and are left out.")
    return records.select(keep)
