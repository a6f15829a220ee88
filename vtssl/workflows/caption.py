"""`vtssl caption`."""

from typing import Any

from vtssl.runtime.devices import choose_device
from vtssl.inference.captioning import caption_images
from vtssl.inference.gallery import open_gallery
from vtssl.network.model import load
from vtssl.settings.sections import Source


def caption(run: str, images: str, data: Source, device: str) -> list[dict[str, Any]]:
    gallery = open_gallery(images, data, "--images")
    return list(caption_images(load(run, choose_device(device)), gallery))
