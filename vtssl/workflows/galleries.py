"""`vtssl search`, `vtssl classify` and `vtssl caption`. What can fail without the model comes before it is loaded."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vtssl.console import log
from vtssl.inference.classification import class_names, classify_images
from vtssl.inference.embedder import Embedder
from vtssl.inference.filters import Where
from vtssl.inference.gallery import open_gallery
from vtssl.inference.search import search_images
from vtssl.inference.stored_probe import OutdatedProbe, StoredProbe
from vtssl.reporting.pages import check_page, write_search_page
from vtssl.settings.sections import Source
from vtssl.storage.runs import Run
from vtssl.workflows.loading import load_on


def search(
    run: str,
    images: str,
    data: Source,
    text: str | None,
    like: Path | None,
    where: Where,
    top: int,
    page: Path | None,
    device: str,
) -> list[dict[str, Any]]:
    if page:
        check_page(page)
    gallery = open_gallery(images, data, "--images", where)
    hits = search_images(load_on(run, device).embedder(), gallery, text, like, top)
    if page:
        write_search_page(page, run, gallery, hits, text, like)
        log.info(f"Wrote {page}.")
    return gallery.results(hits)


def classify(
    run: str, images: str, data: Source, classes: str | None, prompt: str | None, device: str, **answers: bool
) -> Iterator[dict[str, Any]]:
    """`answers` are `allow_none` and `multi_label`."""
    names = None if classes is None else class_names(classes)
    gallery = open_gallery(images, data, "--images")
    model = load_on(run, device).embedder()
    with suppress(OutdatedProbe):
        if names or not _probe_data_has_changed(model):
            return classify_images(model, gallery, names, prompt, **answers)
    from vtssl.workflows.evaluate import linear_eval

    log.info(f"The model or the labelled data of {run} has changed, so its probe is fitted again.")
    linear_eval(run, (StoredProbe.read(Run.at(run).probe).settings or {}) | {"device": device})
    return classify_images(model, gallery, names, prompt, **answers)


def _probe_data_has_changed(model: Embedder) -> bool:
    if model.classifier() or not (model.probe_file and model.probe_file.exists()):
        return False
    from vtssl.evaluation.current import Sources  # A search should not wait for its imports.

    return Sources().have_changed(StoredProbe.read(model.probe_file).fitted_on)


def caption(run: str, images: str, data: Source, device: str) -> list[dict[str, Any]]:
    gallery = open_gallery(images, data, "--images")
    from vtssl.network.loading import load  # It imports torch.
    from vtssl.runtime.devices import choose_device

    return gallery.captions(load(run, choose_device(device)).captioner())
