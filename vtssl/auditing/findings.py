"""What an audit found, as the terminal, the page and the table all show it."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vtssl.auditing.labels import LabelVerdicts
from vtssl.auditing.pairs import PairVerdicts
from vtssl.data.records import Records, Row, grouped

_NUMBER = re.compile(r"(?:^|, )(?:row|line|entry|image) (\d+)$")


class Entry(NamedTuple):
    """One caption of a row, or a row that has none."""

    split: str
    row: Row
    image: int
    """The number of its record."""
    caption: str


@dataclass
class Findings:
    model: str
    records: Records
    entries: list[Entry]
    texts: list[str]
    pairs: PairVerdicts | None
    """Of the entries that have a caption, if the model could read them."""
    labels: LabelVerdicts
    outliers: np.ndarray
    unreadable: int

    @cached_property
    def copies(self) -> list[np.ndarray]:
        """The records of each picture that is there more than once, the most frequent first."""
        rows, bounds = grouped(self.records.first_copies())
        sets = (rows[start:stop] for start, stop in itertools.pairwise(bounds) if stop - start > 1)
        return sorted(sets, key=len, reverse=True)

    @cached_property
    def doubtful_labels(self) -> np.ndarray:
        rows = np.flatnonzero(self.labels.likelier >= 0)
        return rows[(-self.labels.wrong[rows]).argsort(kind="stable")]

    @cached_property
    def ranked(self) -> list[tuple[Entry, float, str | None]]:
        """Each entry, the worst first, with the probability that it is wrong and perhaps a better caption."""
        if self.pairs is None:
            by_label = ((entry, float(self.labels.wrong[entry.image]), None) for entry in self.entries)
            return sorted(by_label, key=lambda own: -own[1])
        captioned, better = [entry for entry in self.entries if entry.caption], self.pairs.better
        judged = [
            (captioned[n], float(self.pairs.wrong[n]), self.texts[better[n]] if n in better else None)
            for n in self.pairs.order.tolist()
        ]
        return [*judged, *((entry, 0.0, None) for entry in self.entries if not entry.caption)]

    def worst(self, count: int) -> list[tuple[Entry, float, str | None]]:
        """The start of `ranked`, with a picture that repeats a caption only once."""
        found: dict[tuple[int, str], tuple[Entry, float, str | None]] = {}
        first = self.records.first_copies()
        for own in self.ranked:
            if len(found) == count:
                break
            found.setdefault((first[own[0].image], own[0].caption), own)
        return list(found.values())

    def results(self) -> Iterator[dict[str, Any]]:
        """`ranked`, as `vtssl audit --json` prints it."""
        first, strays = self.records.first_copies(), set(self.outliers.tolist())
        for (split, row, image, caption), score, better in self.ranked:
            number, likelier = _NUMBER.search(row.place), self.labels.likelier[image]
            yield {
                "image": row.record.image.name,
                "caption": caption,
                "row": int(number[1]) if number else None,
                "score": score,
                "better_caption": better,
                "labels": list(row.record.labels),
                "likelier_label": self.records.classes[likelier] if likelier >= 0 else None,
                "copy_of": self.records.names[first[image]] if first[image] != image else None,
                "unlike_others": image in strays,
                "split": split,
                "place": row.place,
                "fields": row.fields,
            }

    def summary(self) -> list[str]:
        counts = {
            "Labels that look wrong": len(self.doubtful_labels) if self.records.classes else None,
            "Copies": sum(len(rows) - 1 for rows in self.copies),
            "Images unlike all the others": len(self.outliers),
            "Unreadable images, which were not judged": self.unreadable or None,
        }
        rest = ". ".join(f"{what}: {count:,}" for what, count in counts.items() if count is not None)
        return [
            self.pairs.verdict() if self.pairs else "No captions were judged, so the order is by labels.",
            f"{rest}.",
        ]
