"""What inference needs of a model. Anything that provides it can embed, search and classify, with torch or without."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from vtssl.inference.stored_probe import StoredProbe


class Encoder(NamedTuple):
    """The way from inputs of one kind to rows of features."""

    prepare: Callable[[Any], Any] | None
    """Reads one input, in a thread, and raises BadImage if it cannot. Texts need none."""
    encode: Callable[[list[Any]], np.ndarray]
    """A row for each of the prepared inputs."""
    at_once: int
    idle: Callable[[], object] = bool
    """Runs in the place of `encode`, in a process that has no inputs while others have."""


class Embedder(Protocol):
    """A side is "image" or "text". Features are a tower's output, and embeddings lie in the space that both share."""

    @property
    def sides(self) -> Collection[str]: ...

    @property
    def probe_file(self) -> Path | None:
        """Where the model's run keeps its linear probe."""

    def identity(self) -> str:
        """Of the weights and the preprocessing. Results and probes carry it."""

    def image_identity(self) -> str:
        """The same for the image side alone. Vectors of images stay valid for as long as it does."""

    def index_name(self) -> str:
        """The same for all that an image's embedding depends on, and for nothing else."""

    def encoder(self, side: str) -> Encoder:
        """Raises an InputError if the model lacks that side."""

    def project(self, z: np.ndarray, side: str) -> np.ndarray:
        """From features to embeddings of unit length."""

    def logits(self, cosines: np.ndarray) -> np.ndarray: ...

    def prompt(self) -> str:
        """The caption that stands for a class, with {} for its name."""

    def classifier(self) -> StoredProbe | None:
        """The last layer of a fine-tuned model, or the classifier that `adapt` fitted."""
