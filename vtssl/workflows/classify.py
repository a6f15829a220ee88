"""`vtssl classify`."""

from collections.abc import Iterator
from typing import Any

from vtssl.console import log
from vtssl.runtime.devices import choose_device
from vtssl.inference.stored_probe import OutdatedProbe, StoredProbe
from vtssl.inference.classification import class_names, classify_images
from vtssl.inference.gallery import open_gallery
from vtssl.network.model import load
from vtssl.storage.runs import Run
from vtssl.settings.sections import Source
from vtssl.workflows.evaluate import linear_eval


def classify(
    run: str, images: str, data: Source, classes: str | None, prompt: str | None, device: str
) -> Iterator[dict[str, Any]]:
    names = None if classes is None else class_names(classes)
    gallery = open_gallery(images, data, "--images")
    model = load(run, choose_device(device))
    try:
        return classify_images(model, gallery, names, prompt)
    except OutdatedProbe:
        log.info(f"The model of {run} has changed, so its probe is fitted again.")
        linear_eval(run, (StoredProbe.read(Run.at(run).probe).settings or {}) | {"device": device})
        return classify_images(model, gallery, names, prompt)
