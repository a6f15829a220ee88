"""The split that `probe.shots` asks for."""

import numpy as np

from vtssl.data.records import Records
from vtssl.errors import InputError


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
