"""`extract`: the one loop that takes images or texts through a model, in batches and among processes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from vtssl.console import Bar
from vtssl.data.images.decoding import BadImage, or_why_not
from vtssl.errors import InputError
from vtssl.inference.embedder import Encoder
from vtssl.threads import batched, cores_per_process, in_threads

T = TypeVar("T")
# Is told the row of each image that cannot be read, and why. It may raise.
Unreadable = Callable[[int, BadImage], None]


class Peers(Protocol):
    """The processes that share the work, as `runtime.distributed.Processes` has them."""

    @property
    def count(self) -> int: ...

    @property
    def is_main(self) -> bool: ...

    def share(self, rows: int) -> range: ...

    def collect(self, mine: T) -> list[T]: ...


class Extracted(NamedTuple):
    """The numbers of the inputs that could be read, and a row of features for each."""

    rows: np.ndarray
    z: np.ndarray


def _refuse(row: int, error: BadImage) -> None:
    raise error


def extract(
    encoder: Encoder,
    items: Iterable[Any],
    unreadable: Unreadable = _refuse,
    peers: Peers | None = None,
    title: str | None = None,
    total: int | None = None,
) -> Iterator[Extracted]:
    """Yields a block at a time. Each of the `peers` encodes its share of every block, and all get the whole of it."""

    def share(block: list[Any]) -> list[Any]:
        return [block[place] for place in peers.share(len(block))] if peers else block

    blocks, ahead = tee(batched(enumerate(items), encoder.at_once * (peers.count if peers else 1)))
    prepared = _prepared(encoder, (item for block in ahead for _, item in share(block)))
    with Bar(title or "", total, show=bool(title) and total != 1 and (not peers or peers.is_main)) as bar:
        for block in blocks:
            rows = [row for row, _ in share(block)]
            mine = _encoded(encoder, dict(zip(rows, islice(prepared, len(rows)), strict=True)))
            parts = peers.collect(mine) if peers else [mine]
            for row, error in (bad for _, failures in parts for bad in failures.items()):
                unreadable(row, error)
            bar.advance(len(block))
            if found := [part for part, _ in parts if part]:
                yield Extracted(*map(np.concatenate, zip(*found, strict=True)))


def joined(blocks: Iterable[Extracted], most: int) -> Extracted:
    """Blocks of no more than `most` rows in all, as one. A list of them would take twice the memory."""
    rows, z, count = np.empty(most, np.int64), np.empty((0, 0), np.float32), 0
    for block in blocks:
        z = z if count else np.empty((most, *block.z.shape[1:]), block.z.dtype)
        start, count = count, count + len(block.rows)
        rows[start:count], z[start:count] = block
    return Extracted(rows[:count], z[:count])


def extract_texts(
    encoder: Encoder, texts: Sequence[str], peers: Peers | None = None, title: str | None = None
) -> Iterator[Extracted]:
    """Texts of like length go together, so that little of a batch is padding. `in_order` undoes that."""
    order = np.argsort([len(text) for text in texts], kind="stable")
    for rows, z in extract(encoder, (texts[row] for row in order), _refuse, peers, title, len(texts)):
        yield Extracted(order[rows], z)


def in_order(blocks: Iterable[Extracted], count: int) -> np.ndarray:
    """The features of all `count` inputs."""
    rows, z = joined(blocks, count)
    return z[rows.argsort()]


def finite(z: np.ndarray, remedy: str = "Train") -> np.ndarray:
    # Either end is NaN if any value is, and finding them takes a fraction of the time of isfinite.
    if z.size and not np.isfinite([z.min(), z.max()]).all():
        raise InputError(f"The model's features are not finite. {remedy} it again, with a lower train.lr.")
    return z


def _prepared(encoder: Encoder, items: Iterator[Any]) -> Iterator[Any]:
    if (prepare := encoder.prepare) is None:
        return items
    # Each thread takes its part of a batch at once, since to hand over single images costs more than a cached one does.
    threads = cores_per_process()
    groups = batched(items, math.ceil(encoder.at_once / threads))
    return chain.from_iterable(in_threads(lambda own: [or_why_not(prepare, i) for i in own], groups, 2 * threads))


def _encoded(encoder: Encoder, inputs: dict[int, Any]) -> tuple[Extracted | None, dict[int, BadImage]]:
    failures = {row: error for row, error in inputs.items() if isinstance(error, BadImage)}
    good = {row: ready for row, ready in inputs.items() if row not in failures}
    if not good:
        encoder.idle()
        return None, failures
    return Extracted(np.array([*good]), encoder.encode([*good.values()])), failures
