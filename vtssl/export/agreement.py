"""The check that an export, loaded again from its folder, computes what the run does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vtssl.errors import first_line
from vtssl.export.formats import refusal
from vtssl.network.model import Model

TOLERANCE = 1e-4
# The first is padded and has capitals, and the second is cut.
_TEXTS = ["A Dog", "Two cats sit on a long, sunny beach. " * 80]

_Encode = Callable[[list[Any]], Tensor]


def check_agrees(model: Model, kind: str, encode_images: _Encode, encode_texts: _Encode) -> None:
    """Refuses an export whose unit-length embeddings, or their scores, are not the model's."""
    # One wide and one tall, so that a crop and a squash differ.
    colours = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8))
    images = [colours.resize((331, 214)), colours.resize((97, 150))]
    x, s = model.encode_images(images, projected=True), model.encode_texts(_TEXTS, projected=True)
    found_x, found_s = encode_images(images), encode_texts(_TEXTS)
    differences = {"image embeddings": found_x - x, "text embeddings": found_s - s}
    for name, difference in (differences | {"scores": found_x @ found_s.T - x @ s.T}).items():
        if not (largest := difference.abs().max().item()) <= TOLERANCE:
            raise refusal(model, kind, f"this run: its {name} would differ by {largest:.1e}")


@contextmanager
def refusing_failures(model: Model, kind: str) -> Iterator[None]:
    """Turns a library's failure to build or run an architecture into a refusal."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise refusal(model, kind, f"this run's towers ({first_line(error)})") from error
