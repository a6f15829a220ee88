"""The loader's worker processes: how they start, hand over a batch, fail and end. torch's DataLoader runs them."""

import gc
import itertools
import multiprocessing
import pickle
import signal
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vtssl.console import log
from vtssl.errors import Error, InputError, first_line

_MORE_SHARED_MEMORY = "Give the container more, as with `docker run --shm-size 8g`, or lower data.workers."


class _Piped(NamedTuple):
    """A result as plain pickled bytes, which pass through a pipe and need no shared memory."""

    result: bytes


class _Sending(Dataset[Any]):
    """Moves each result to shared memory itself. The queue would do it in a thread, whose errors reach nobody."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._has_room = dataset, True

    def __getitem__(self, item: Any) -> Any:
        try:
            result = self._dataset[item]
        except Error as error:
            return error  # Raised here, it would arrive with a traceback in its message.
        try:
            for tensor in _tensors(result) if self._has_room else ():
                tensor.share_memory_()
        except RuntimeError:
            self._has_room = False
        return result if self._has_room else _Piped(pickle.dumps(result))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def start_method() -> str:
    """How Python will start a worker. Asking this way does not fix the choice for the rest of the program."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def in_workers(
    dataset: Any, items: Iterable[Any], workers: int, pin: bool, seconds: float
) -> Generator[Any, None, None]:
    """Yields `dataset[item]` for each item, in order. A worker that takes more than `seconds` counts as stuck."""
    # The first items may take long, and a signal must not find workers that nothing would end.
    items = iter(items)
    items = itertools.chain(list(itertools.islice(items, workers)), items)
    loader = DataLoader(
        _Sending(dataset),
        batch_size=None,
        sampler=items,
        collate_fn=_as_it_is,
        num_workers=workers,
        # Each item is a whole batch, which may be huge.
        prefetch_factor=1,
        pin_memory=pin,
        timeout=seconds,
        worker_init_fn=_start,
        # Without a generator of its own, starting a loader draws from the global one.
        generator=torch.Generator(),
    )
    with _explaining_start():
        iterator: Any = iter(loader)
    is_waiting = False
    try:
        while True:
            is_waiting = True
            result = next(iterator, None)
            is_waiting = False
            if result is None:
                return
            if isinstance(result, Error):
                raise result
            if isinstance(result, _Piped):
                _warn_of_short_memory()
                result = pickle.loads(result.result)
            yield result
    except RuntimeError as error:
        if str(error).startswith("DataLoader timed out"):
            raise Error(
                f"A data loader worker has given no batch for {seconds:.0f} seconds. Check the disk or server that "
                "holds the images, and repeat the command to resume. With --data.workers 0 there is no such limit."
            ) from None
        raise dead_worker(error) or error from None
    finally:
        _end(iterator, at_once=is_waiting)


def dead_worker(error: Exception) -> Error | None:
    """Explains torch's error for a worker that has died. A signal handler raises it, so it can turn up anywhere."""
    if not str(error).startswith("DataLoader worker (pid"):
        return None
    script = ' A script must call vtssl under `if __name__ == "__main__":`.' if start_method() != "fork" else ""
    return Error(
        f"A data loader worker has died ({first_line(error).partition('. ')[0]}). Memory or shared memory may have "
        f"run out. {_MORE_SHARED_MEMORY} With 0, an error of its own is shown.{script} Repeat the command to resume."
    )


@cache
def _warn_of_short_memory() -> None:
    log.warning(f"Shared memory is full, so batches take a slower way. {_MORE_SHARED_MEMORY}")


@contextmanager
def _explaining_start() -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"Data loader workers get their work pickled on this system, which failed ({first_line(error)}). "
            "Define the transform at the top of a module, or set data.workers to 0."
        ) from None
    except OSError as error:  # The queues' locks need a little shared memory too.
        raise Error(f"The data loader's workers cannot start ({first_line(error)}). {_MORE_SHARED_MEMORY}") from None


def _end(iterator: Any, at_once: bool) -> None:
    """Ends the workers now, since a traceback would keep them alive, and Python would wait for them at exit.

    torch has no public way to do so. If these names go, it ends the workers itself once the iterator is collected.
    """
    with suppress(AttributeError):
        # From here on, torch must not report a worker's death.
        if iterator._worker_pids_set:
            torch.utils.data._utils.signal_handling._remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
        # They ignore the SIGTERM with which torch ends one that does not answer.
        for worker in iterator._workers:
            worker.terminate = worker.kill
            if at_once:
                worker.kill()
        # The thread that pins batches never returns from one whose worker died halfway through sending it.
        if pinning := getattr(iterator, "_pin_memory_thread", None):
            pinning.join = partial(pinning.join, 1)
        iterator._shutdown_workers()


def _as_it_is(result: Any) -> Any:
    return result


def _start(_worker: int) -> None:
    # A collection writes to every object, and so would copy all that the fork shares.
    gc.freeze()
    # Ctrl-C and Slurm signal every process, but the workers must last until the checkpoint is saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
