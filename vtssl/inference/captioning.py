"""Writing a caption for each image of a gallery."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vtssl.console import track
from vtssl.data.images.decoding import BadImage
from vtssl.network.embedder import generate_readable
from vtssl.inference.gallery import Gallery

if TYPE_CHECKING:
    from vtssl.network.model import Model


def caption_images(model: Model, gallery: Gallery) -> Iterator[dict[str, Any]]:
    """Yields a result for each image that can be read, in order."""
    decoder, count, captioned = model.needed_caption_decoder(), len(gallery.images), 0
    for row, ids in enumerate(track(generate_readable(model, gallery.images), "Captioning", count, show=count > 1)):
        if isinstance(ids, BadImage):
            gallery.warn_unreadable(row, ids)
        else:
            captioned += 1
            yield {"image": gallery.name(row), "caption": decoder.text(ids)}
    if count and not captioned:
        raise gallery.none_readable()
