"""Lazy streams of work, for decoding images while a tower is busy."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from vtssl.distributed import cores_per_process

T = TypeVar("T")
R = TypeVar("R")


def in_threads(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Maps a function over items in threads. Unlike `Executor.map`, it holds only `ahead` results at once."""
    with ThreadPoolExecutor(cores_per_process()) as pool:
        started: deque[Future[R]] = deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """An endless iterator, whose next item is fetched while the last one is in use."""
    pool = ThreadPoolExecutor(1)
    try:
        coming = pool.submit(next, items)
        while True:
            item = coming.result()
            coming = pool.submit(next, items)
            yield item
    finally:
        pool.shutdown(wait=False)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch
