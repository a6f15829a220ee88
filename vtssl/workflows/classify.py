"""`vtssl classify`."""

from collections.abc import Iterator
from typing import Any

from vtssl.inference.classification import class_names, classify_images
from vtssl.inference.gallery import open_gallery
from vtssl.settings.sections import Source
from vtssl.workflows.loading import load_on_best_device


def classify(run: str, images: str, data: Source, classes: str | None, prompt: str | None) -> Iterator[dict[str, Any]]:
    names = None if classes is None else class_names(classes)
    gallery = open_gallery(images, data, "--images")
    return classify_images(load_on_best_device(run), gallery, names, prompt)
