"""The features of a whole split. Each process encodes its share, and all get every row once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vtssl.console import Bar, log
from vtssl.data.images.decoding import BadImage, or_why_not
from vtssl.data.records import Records
from vtssl.runtime.distributed import Processes, cores_per_process
from vtssl.errors import InputError
from vtssl.network.cached import CachedTower
from vtssl.threads import batched, in_threads
from vtssl.network.towers.base import AT_ONCE, at_once

if TYPE_CHECKING:
    from vtssl.network.model import Model


class Features(NamedTuple):
    records: Records
    """The records whose images could be read."""
    z: Tensor
    unreadable: int


def encode_readable(
    model: Model, images: Iterable[Any], cached: CachedTower | None = None, precision: str = "fp32"
) -> Iterator[Tensor | BadImage]:
    """Yields each image's features, or the reason that it cannot be read."""
    resize = model.needed_image_tower().resize

    def encode(prepared: list[Any]) -> Tensor:
        inputs = cached(prepared) if cached else torch.stack(prepared).to(model.device)
        return model.encode("image", [inputs], precision=precision)

    if cached:
        return _in_batches(partial(cached.cache.images, pixels=resize.whole), encode, images, cached.at_once)
    return encode_prepared(resize.whole, encode, images, at_once("image", model.device))


def encode_prepared(
    prepare: Callable[[Any], Any],
    encode: Callable[[list[Any]], Tensor],
    items: Iterable[Any],
    size: int = AT_ONCE["image"],
) -> Iterator[Tensor | BadImage]:
    """Runs `prepare` on the items in threads, and `encode` on batches of those that it could read."""
    return _in_batches(lambda group: [or_why_not(prepare, item) for item in group], encode, items, size)


def _in_batches(
    prepare: Callable[[list[Any]], list[Any]], encode: Callable[[list[Any]], Tensor], items: Iterable[Any], size: int
) -> Iterator[Tensor | BadImage]:
    # Each thread takes its part of a batch at once, since to hand over single images costs more than a cached one does.
    threads = cores_per_process()
    groups = in_threads(prepare, batched(items, math.ceil(size / threads)), ahead=2 * threads)
    for batch in batched(chain.from_iterable(groups), size):
        good = [item for item in batch if not isinstance(item, BadImage)]
        rows = iter(encode(good).unbind() if good else ())
        yield from (item if isinstance(item, BadImage) else next(rows) for item in batch)


def image_features(
    model: Model, cached: CachedTower | None, records: Records, processes: Processes, max_bad_share: float
) -> Features:
    images = map(records.image, processes.share(len(records)))
    rows = encode_readable(model, images, cached, cached.precision if cached else "fp32")
    return collect_features(rows, model.width, model, records, processes, max_bad_share)


def collect_features(
    mine: Iterable[Tensor | BadImage],
    width: int,
    model: Model,
    records: Records,
    processes: Processes,
    max_bad_share: float,
    title: str = "Encoding images",
) -> Features:
    """Joins all processes' rows, of which `mine` are this one's, and leaves out the unreadable images."""
    share = processes.share(len(records))
    z = torch.empty(len(share), width)
    readable = torch.ones(len(share), dtype=torch.uint8)
    with Bar(title, len(share), show=processes.is_main) as bar:
        for block in batched(enumerate(mine), AT_ONCE["image"]):
            for row, bad in (pair for pair in block if isinstance(pair[1], BadImage)):
                log.warning(f"{bad} It is left out.")
                readable[row] = 0
            rows = [z.new_zeros(width) if isinstance(found, BadImage) else found for _, found in block]
            torch.stack(rows, out=z[block[0][0] : block[0][0] + len(block)])
            bar.advance(len(block))
    keep = _gather(readable, len(records), model, processes).bool().numpy()
    unreadable = int(np.sum(~keep))
    if unreadable > max_bad_share * len(records) or unreadable == len(records):
        raise InputError(
            f"{unreadable} of the {len(records)} images of {records.source} are unreadable, which is more than "
            f"data.max_bad_share ({max_bad_share}) allows. Mend the images named above, or raise it."
        )
    z = _gather(z, len(records), model, processes)
    return Features(records.select(keep), z[keep] if unreadable else z, unreadable)


def text_features(model: Model, texts: Sequence[str], processes: Processes, projected: bool = True) -> Tensor:
    share = processes.share(len(texts))
    parts = [model.encode_texts([], projected)]
    with Bar("Encoding texts", len(share), show=processes.is_main) as bar:
        for batch in batched(texts[share.start : share.stop], 2048):
            parts.append(model.encode_texts(batch, projected, at_once("text", model.device)))
            bar.advance(len(batch))
    return _gather(torch.cat(parts), len(texts), model, processes)


def record_text_features(model: Model, records: Records, processes: Processes) -> Features:
    """The features Z_S of each record's text."""
    records = records.with_text(processes.warn)
    if not records:
        raise InputError(f"{records.source} has no text. Name its column with data.caption_column.")
    return Features(records, text_features(model, list(map(records.text, range(len(records)))), processes, False), 0)


def _gather(mine: Tensor, rows: int, model: Model, processes: Processes) -> Tensor:
    whole = processes.gather(mine.to(model.device), rows).cpu()
    # Either end is NaN if any value is, and finding them takes a fraction of the time of isfinite.
    if whole.numel() and not all(end.isfinite() for end in whole.aminmax()):
        first = "If a GPU's half precision overflows, pass --train.precision fp32. Otherwise train"
        remedy = "Train" if model.device.type == "cpu" else first
        raise InputError(f"The model's features are not finite. {remedy} it again, with a lower train.lr.")
    return whole
