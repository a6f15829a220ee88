"""The features of a whole split. Each process encodes its share, and all get every row once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vtssl.console import Bar, log
from vtssl.data.images import BadImage, ImageInput, decode
from vtssl.data.records import Records
from vtssl.data.threads import batched, in_threads
from vtssl.distributed import Processes
from vtssl.errors import InputError
from vtssl.model import IMAGES_AT_ONCE, Model


class Features(NamedTuple):
    records: Records
    """The records whose images could be read."""
    z: Tensor
    unreadable: int


def encode_readable(model: Model, images: Iterable[ImageInput]) -> Iterator[Tensor | BadImage]:
    """For each image in turn, its Z_X or the reason that it has none."""

    def pixels(image: ImageInput) -> Tensor | BadImage:
        try:
            return model.image_tower.resize(decode(image))
        except BadImage as error:
            return error

    for batch in batched(in_threads(pixels, images, ahead=IMAGES_AT_ONCE), IMAGES_AT_ONCE):
        good = [item for item in batch if isinstance(item, Tensor)]
        rows = iter(model.encode("image", [torch.stack(good).to(model.device)] if good else []))
        yield from (next(rows) if isinstance(item, Tensor) else item for item in batch)


def image_features(model: Model, records: Records, processes: Processes, max_bad_share: float) -> Features:
    share = processes.share(len(records))
    z = torch.zeros(len(share), model.image_tower.width)
    readable = torch.ones(len(share), dtype=torch.uint8)
    with Bar("Encoding images", len(share), show=processes.is_main) as bar:
        for row, encoded in enumerate(encode_readable(model, map(records.image, share))):
            if isinstance(encoded, BadImage):
                log.warning(f"{encoded} It is left out.")
                readable[row] = 0
            else:
                z[row] = encoded
            bar.advance()
    keep = _gather(readable, len(records), model, processes).bool().numpy()
    unreadable = int(np.sum(~keep))
    if unreadable > max_bad_share * len(records) or unreadable == len(records):
        raise InputError(
            f"{unreadable} of the {len(records)} images of {records.source} are unreadable, which is more than "
            f"data.max_bad_share ({max_bad_share}) allows. Mend the images named above, or raise it."
        )
    z = _gather(z, len(records), model, processes)
    return Features(records.select(keep), z[keep] if unreadable else z, unreadable)


def text_features(model: Model, texts: Sequence[str], processes: Processes) -> Tensor:
    """G(Z_S) at unit length."""
    share = processes.share(len(texts))
    parts = [model.encode_texts([], projected=True)]
    with Bar("Encoding texts", len(share), show=processes.is_main) as bar:
        for batch in batched(texts[share.start : share.stop], 2048):
            parts.append(model.encode_texts(batch, projected=True))
            bar.advance(len(batch))
    return _gather(torch.cat(parts), len(texts), model, processes)


def _gather(mine: Tensor, rows: int, model: Model, processes: Processes) -> Tensor:
    whole = processes.gather(mine.to(model.device), rows).cpu()
    if not all(block.isfinite().all() for block in whole.split(4096)):
        raise InputError("The model's features are not finite. Train it again, with a lower train.lr.")
    return whole
