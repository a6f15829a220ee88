"""What a model has trained on, in its own run and in every run that it started from. It is saved with the weights."""

import hashlib
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from vtssl.data.images.twins import SKETCH, has_detail, lookalikes
from vtssl.data.records import Records
from vtssl.data.sources.digests import text_digests
from vtssl.data.sources.earlier_splits import sampled_digests
from vtssl.errors import InputError, first_line
from vtssl.formats.files import FORMAT_VERSION, NewerFormat

FILE = "trained-on.npz"


def _no_digests() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """It holds no name and no path, so it stays true when the data is moved, renamed or deleted."""

    digests: np.ndarray = field(default_factory=_no_digests)
    """Of the images and the texts, sorted."""
    sketched: np.ndarray = field(default_factory=_no_digests)
    """The digest that goes with each of `sketches`."""
    sketches: np.ndarray = field(default_factory=lambda: np.zeros((0, SKETCH), np.uint8))
    sampled: np.ndarray = field(default_factory=_no_digests)
    """The digests that runs of format 2 stored, for the images that are known by nothing else."""
    unknown: tuple[str, ...] = ()
    """A sentence for each part of the training that cannot be known."""
    validated: np.ndarray = field(default_factory=_no_digests)
    """The digests of what it has validated on."""
    exact_only: bool = False
    """Whether some images are known by their bytes alone, so that a resized copy would pass for a new one."""

    @classmethod
    def of(cls, records: Records) -> "TrainedOn":
        digests = np.setdiff1d(np.concatenate([records.digests, text_digests(records)]), 0)
        if not records.sketches.size:
            return cls(digests)
        # A sketch is kept only if it tells its picture from all the others here.
        sketched, rows = np.unique(records.digests, return_index=True)
        sketches, pictures = records.sketches[rows], records.first_copies()[rows]
        pairs, is_unique = lookalikes(sketches, sketches), np.zeros(len(rows), dtype=bool)
        is_unique[pairs[:, 0]] = True  # Unless it is in a crowd, it finds itself.
        is_unique[pairs[pictures[pairs[:, 0]] != pictures[pairs[:, 1]], 0]] = False
        keep = is_unique & has_detail(sketches)
        return cls(digests, sketched[keep], sketches[keep])

    @classmethod
    def not_known(cls, model: Path, reason: str) -> "TrainedOn":
        return cls(unknown=(f"What {model.name} trained on cannot be known, since {reason}.",))

    @classmethod
    def read(cls, folder: Path) -> "TrainedOn | None":
        """None if the folder has no such record."""
        if not (file := folder / FILE).is_file():
            return None
        try:
            with np.load(file, allow_pickle=False) as stored:
                if stored["format_version"] > FORMAT_VERSION:
                    raise NewerFormat(f"{file} is of a newer vtssl. Upgrade vtssl.")
                arrays = (stored[name] for name in ("digests", "sketched", "sketches", "sampled"))
                unknown = tuple(stored["unknown"].tolist())
                return replace(
                    cls(*arrays), unknown=unknown, validated=stored["validated"], exact_only=bool(stored["exact_only"])
                )
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{file} is damaged ({first_line(error)}). Restore it from a copy.") from None

    def write(self, folder: Path) -> None:
        arrays: dict[str, Any] = vars(self) | {"unknown": np.array(self.unknown, str)}
        np.savez(folder / FILE, format_version=FORMAT_VERSION, **arrays)

    @property
    def count(self) -> int:
        return len(self.digests) + len(self.sampled)

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        new = ~np.isin(other.sketched, self.sketched)
        return TrainedOn(
            np.union1d(self.digests, other.digests),
            np.concatenate([self.sketched, other.sketched[new]]),
            np.concatenate([self.sketches, other.sketches[new]]),
            np.union1d(self.sampled, other.sampled),
            tuple(dict.fromkeys(self.unknown + other.unknown)),
            np.union1d(self.validated, other.validated),
            self.exact_only or other.exact_only,
        )

    def identity(self) -> str:
        return hashlib.sha256(self.digests.tobytes() + self.sampled.tobytes()).hexdigest()[:32]

    def without_sketches(self) -> "TrainedOn":
        """For a model that may be published, since a sketch shows a little of its picture."""
        return TrainedOn(
            self.digests,
            sampled=self.sampled,
            unknown=self.unknown,
            exact_only=self.exact_only or len(self.sketches) > 0,
        )

    def has(self, records: Records) -> np.ndarray:
        """A mask of the records with the very bytes or text that it has trained on."""
        found = np.isin(records.digests, self.digests)
        return found | np.isin(sampled_digests(records), self.sampled) if len(self.sampled) else found

    def resembles(self, records: Records, apart_from: np.ndarray) -> np.ndarray:
        """A mask of the records that match a sketch. `apart_from` are the digests of images whose pixels can decide."""
        found, sketches = np.zeros(len(records), dtype=bool), self.sketches[~np.isin(self.sketched, apart_from)]
        if len(sketches) and records.sketches.size:
            found[lookalikes(records.sketches, sketches)[:, 0]] = True
        return found


NOTHING = TrainedOn()
