"""Lazy streams of work, for decoding images while a tower is busy."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

import joblib

T = TypeVar("T")
R = TypeVar("R")


def cores_per_process() -> int:
    """This process's share of the cores that the machine, or its container's CPU quota, allows."""
    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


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
    asked: SimpleQueue[Future[T] | None] = SimpleQueue()

    def fetch() -> None:
        while future := asked.get():
            try:
                future.set_result(next(items))
            except BaseException as error:
                future.set_exception(error)

    # Not an executor, whose thread Python would wait for at exit, even while a server is stalling.
    Thread(target=fetch, daemon=True).start()
    try:
        asked.put(coming := Future[T]())
        while True:
            item = coming.result()
            asked.put(coming := Future[T]())
            yield item
    finally:
        asked.put(None)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch
