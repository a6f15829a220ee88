"""`vtssl search`."""

from pathlib import Path
from typing import Any

from vtssl.console import log
from vtssl.runtime.devices import choose_device
from vtssl.inference.gallery import open_gallery
from vtssl.inference.search import search_images
from vtssl.network.model import load
from vtssl.reporting.pages import check_page
from vtssl.reporting.search_page import write_search_page
from vtssl.settings.sections import Source


def search(
    run: str, images: str, data: Source, text: str | None, like: Path | None, top: int, page: Path | None, device: str
) -> list[dict[str, Any]]:
    # Loading and encoding take long, so what can fail without them comes first.
    if page:
        check_page(page)
    gallery = open_gallery(images, data, "--images")
    hits = search_images(load(run, choose_device(device)), gallery, text, like, top)
    if page:
        write_search_page(page, run, gallery, hits, text, like)
        log.info(f"Wrote {page}.")
    return gallery.results(hits)
