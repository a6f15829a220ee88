"""The page of `vtssl search --html`."""

import base64
import io
from pathlib import Path

from vtssl.data.images.decoding import BadImage, ImageInput, MinimumSize, decode
from vtssl.inference.gallery import Gallery, Hit
from vtssl.reporting.pages import write_page
from vtssl.threads import in_threads

_SIDE = 320
# The title holds the mark of vtssl's own pages, which must stay near the start of the file.
_LONGEST_TITLE = 80


def write_search_page(
    path: Path, model: str, gallery: Gallery, hits: list[Hit], text: str | None, like: Path | None
) -> None:
    thumbnails = in_threads(_thumbnail, (gallery.images[hit.row] for hit in hits), ahead=8)
    query = text or f"Images like {like}"
    write_page(
        path,
        "search.html.jinja",
        name=query[:_LONGEST_TITLE],
        query=query,
        like=like and _thumbnail(like),
        model=model,
        source=gallery.source,
        count=len(gallery.images),
        results=list(zip(gallery.results(hits), thumbnails, strict=True)),
    )


def _thumbnail(source: ImageInput) -> str | None:
    """A small JPEG in base64. None if the image has become unreadable since it was indexed."""
    try:
        image = decode(source, MinimumSize(_SIDE**2, _SIDE))
    except BadImage:
        return None
    image.thumbnail((_SIDE, _SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80, comment=b"")
    return base64.b64encode(file.getvalue()).decode()
