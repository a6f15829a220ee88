"""`vtssl classify`."""

from collections.abc import Iterator
from typing import Any

from vtssl.devices import choose_device
from vtssl.inference.classification import class_names, classify_images
from vtssl.inference.gallery import open_gallery
from vtssl.model import load
from vtssl.settings.sections import Source


def classify(
    run: str, images: str, data: Source, classes: str | None, prompt: str | None, device: str
) -> Iterator[dict[str, Any]]:
    names = None if classes is None else class_names(classes)
    gallery = open_gallery(images, data, "--images")
    return classify_images(load(run, choose_device(device)), gallery, names, prompt)
