"""Pages that need no other file, no script and no network."""

import base64
import io
import re
from pathlib import Path
from typing import Any

import jinja2

from vtssl.console import printable
from vtssl.data.images.decoding import BadImage, ImageInput, MinimumSize, decode
from vtssl.formats.files import atomic, check_ours
from vtssl.inference.gallery import Gallery, Hit
from vtssl.threads import in_threads

_NO_MARK = r"[^\u202a-\u202e\u2066-\u2069]"
# Right-to-left text sets off a phrase with a pair of marks. One that is not closed would turn the page's own text.
_MARKS = re.compile(rf"([\u202a\u202b]{_NO_MARK}*\u202c|[\u2066-\u2068]{_NO_MARK}*\u2069)|[\u202a-\u202c\u2066-\u2069]")
_ESCAPED = re.compile(r"[^\t\n\r -~\u2028-\u202c\u2066-\u2069]+")
_SIDE = 320
# The title holds the mark of vtssl's own pages, which must stay near the start of the file.
_LONGEST_TITLE = 80


def check_page(path: Path) -> None:
    check_ours(path, " · vtssl</title>")


def write_page(path: Path, template: str, **values: Any) -> Path:
    check_page(path)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vtssl.reporting"),
        autoescape=True,
        finalize=_harmless,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(**values)
    with atomic(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return path


def _harmless(value: object) -> object:
    """Spells out control codes and the marks that reverse letters, as the terminal does."""
    if hasattr(value, "__html__"):  # A macro's output, whose values have been here.
        return value
    paired = _MARKS.sub(lambda match: match[1] or "", str(value))
    return _ESCAPED.sub(lambda match: printable(match[0]), paired)


def write_search_page(
    path: Path, model: str, gallery: Gallery, hits: list[Hit], text: str | None, like: Path | None
) -> None:
    thumbnails = in_threads(thumbnail, (gallery.images[hit.row] for hit in hits), ahead=8)
    query = text or f"Images like {like}"
    write_page(
        path,
        "search.html.jinja",
        name=query[:_LONGEST_TITLE],
        query=query,
        like=like and thumbnail(like),
        model=model,
        source=gallery.source,
        count=len(gallery.images),
        results=list(zip(gallery.results(hits), thumbnails, strict=True)),
    )


def thumbnail(source: ImageInput) -> str | None:
    """A small JPEG in base64. None if the image has become unreadable since it was indexed."""
    try:
        image = decode(source, MinimumSize(_SIDE**2, _SIDE))
    except BadImage:
        return None
    image.thumbnail((_SIDE, _SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80, comment=b"")
    return base64.b64encode(file.getvalue()).decode()
