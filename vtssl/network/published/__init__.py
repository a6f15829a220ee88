"""Published image-text models, taken apart into vtssl's towers and heads, and put together again for export."""

from typing import Any, NamedTuple

from torch import Tensor

from vtssl.errors import InputError
from vtssl.network.towers.base import Tower
from vtssl.network.towers.hub import explained, locate
from vtssl.network.towers.layouts import sentence_modules
from vtssl.registry import ALIGNED, resolve

_KEY = "The model"


class Parts(NamedTuple):
    """What an aligned model is made of."""

    towers: dict[str, Tower]
    projections: dict[str, dict[str, Tensor]]
    """For each side, the weight and perhaps the bias of its linear projection. Empty if it has none."""
    logit_scale: float
    logit_bias: float | None
    origin: dict[str, Any]
    """The `library` that it came from, and what that needs to build it again."""


def read_published(name: str) -> Parts:
    """Reads a model from its folder, or by its hub name."""
    for library in map(resolve, ALIGNED.values()):
        if library.recognises(_KEY, name):
            return library.read(_KEY, name)
    with explained(_KEY, name, "Check the name."):
        locate(name)  # Raises if it cannot be had at all.
    if [kind for kind, _ in sentence_modules(name)][:1] == ["Router"]:
        raise InputError(
            f"{name} is a sentence-transformers Router, which vtssl does not read whole. Name the run that it was "
            "exported from, or give the folders of its towers as --image.name and --text.name."
        )
    raise InputError(
        f"{name} is not a run, and not a CLIP, SigLIP or open_clip model. "
        "To train from a single tower, give it as --image.name or --text.name."
    )
