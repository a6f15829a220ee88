"""The features of a whole split. Each process encodes its share, and all get every row."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vtssl.data.images.decoding import BadImage, StoredImage
from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.inference.embedder import Encoder
from vtssl.inference.extraction import extract, extract_texts, finite, in_order, joined
from vtssl.network.cached import CachedTower
from vtssl.network.embedder import encoder_of
from vtssl.network.model import Model
from vtssl.runtime.distributed import Processes


class Features(NamedTuple):
    records: Records
    """The records whose images could be read."""
    z: Tensor
    unreadable: int


def readable(
    encoder: Encoder,
    items: Iterable[Any],
    records: Records,
    processes: Processes,
    max_bad_share: float,
    title: str = "Encoding images",
) -> tuple[Records, np.ndarray]:
    """Encodes an item for each record, and leaves out the records whose images cannot be read."""

    def warn(row: int, error: BadImage) -> None:
        processes.warn(f"{error} It is left out.")

    rows, z = joined(extract(encoder, items, warn, processes, title, len(records)), len(records))
    if (unreadable := len(records) - len(rows)) > max_bad_share * len(records) or not len(rows):
        raise InputError(
            f"{unreadable} of the {len(records)} images of {records.source} are unreadable, which is more than "
            f"data.max_bad_share ({max_bad_share}) allows. Mend the images named above, or raise it."
        )
    return records.select(np.isin(np.arange(len(records)), rows)), z


def image_encoder(model: Model, cached: CachedTower | None, precision: str = "fp32") -> Encoder:
    """Takes what `images_of` gives."""
    if cached:
        return cached.encoder(precision)
    return encoder_of(model, "image", precision)._replace(prepare=lambda item: model.transform(item[0]))


def images_of(records: Records) -> Iterator[tuple[StoredImage, int]]:
    return zip(map(records.image, range(len(records))), map(int, records.digests), strict=True)


def image_features(
    model: Model, cached: CachedTower | None, records: Records, processes: Processes, max_bad_share: float
) -> Features:
    encoder = image_encoder(model, cached, cached.precision if cached else "fp32")
    found, z = readable(encoder, images_of(records), records, processes, max_bad_share)
    return Features(found, finite_tensor(z, model), len(records) - len(found))


def text_features(model: Model, texts: Sequence[str], processes: Processes) -> Tensor:
    blocks = extract_texts(encoder_of(model, "text"), texts, processes, "Encoding texts")
    return finite_tensor(in_order(blocks, len(texts)), model)


def record_text_features(model: Model, records: Records, processes: Processes) -> Features:
    """The features Z_S of each record's text."""
    records = records.with_text(processes.warn)
    if not records:
        raise InputError(f"{records.source} has no text. Name its column with data.caption_column.")
    return Features(records, text_features(model, list(map(records.text, range(len(records)))), processes), 0)


def finite_tensor(z: np.ndarray, model: Model) -> Tensor:
    on_gpu = "If a GPU's half precision overflows, pass --train.precision fp32. Otherwise train"
    return torch.from_numpy(finite(z, "Train" if model.device.type == "cpu" else on_gpu))
