"""The methods that a loaded model has on torch and on ONNX Runtime alike, and the checks of their arguments."""

import os
from collections.abc import Iterable
from typing import Any

from PIL import Image

from vtssl.data.images.decoding import ImageInput, decode
from vtssl.errors import InputError, checks_arguments
from vtssl.inference.classification import classify_images
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import Extracted, extract, extract_texts
from vtssl.inference.filters import Where
from vtssl.inference.gallery import Images, open_gallery
from vtssl.inference.search import search_images
from vtssl.settings.sections import Source


class Methods:
    def embedder(self) -> Embedder:
        raise NotImplementedError

    @checks_arguments
    def search(
        self,
        query: str | None = None,
        images: Images | None = None,
        top: int = 10,
        *,
        like: ImageInput | None = None,
        where: Where | None = None,
        grouped: bool = True,
    ) -> list[dict[str, Any]]:
        """The `top` images that best match the text `query` or the image `like`: each `image` and `score`, best first.

        `images` is a folder, a manifest or another source, or a list of paths and PIL images. Their embeddings are
        cached on disk, so a later search encodes only those that are new or changed. A manifest's hits have its other
        columns as `fields`, by which `where` filters, as in {"colour": ["Red", "Pink"]}. A product or another group
        appears once, unless `grouped` is false.
        """
        gallery = open_gallery(images, None if grouped else Source(group_column=None), where=where)
        return gallery.results(search_images(self.embedder(), gallery, query, like, top))

    @checks_arguments
    def predict(
        self,
        images: Images,
        classes: Iterable[str] | None = None,
        *,
        allow_none: bool = False,
        multi_label: bool = False,
    ) -> list[dict[str, Any]]:
        """Each `image` with its best `label`, that label's `score`, and the `scores` of all classes.

        It goes by the names in `classes`, or else by the model's own classifier, or else by the run's linear probe.
        With `allow_none`, `label` is None for an image of no class. With `multi_label`, or if the training images had
        several labels, `labels` lists every class that fits. `images` is as in `search`.
        """
        return list(classify_images(self.embedder(), open_gallery(images), classes, None, allow_none, multi_label))

    def _extracted(self, side: str, inputs: Iterable[Any], batch_size: int) -> list[Extracted]:
        if batch_size < 1:
            raise InputError(f"batch_size is {batch_size}, but must be at least 1.")
        encoder = self.embedder().encoder(side)._replace(at_once=batch_size)
        if side == "text":
            return list(extract_texts(encoder, checked_texts(inputs)))
        # Pillow reads an opened file lazily, which is not safe from two threads.
        return list(extract(encoder, (decode(own) if isinstance(own, Image.Image) else own for own in several(inputs))))


def several(items: Any) -> Iterable[Any]:
    """The items as an iterable. One path or text counts as a list of one, not as its characters."""
    return [items] if isinstance(items, str | os.PathLike | Image.Image) else items


def checked_texts(texts: Iterable[str]) -> list[str]:
    texts = list(several(texts))
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Text {index} is {text!r}, which is not a string.")
    return texts
