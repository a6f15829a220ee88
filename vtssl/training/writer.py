"""The thread that saves models and checkpoints while the work goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Writer:
    """Writes in a thread of its own, one thing at a time, so that training stops only for a copy in memory."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: list[Future[None]] = []

    def submit(self, finish: Callable[[], None]) -> None:
        """After a failure nothing more is written, since a run with a model but no checkpoint could not resume."""
        self._pending.append(self._thread.submit(lambda: None if self.has_failed else finish()))

    @property
    def has_failed(self) -> bool:
        return any(write.done() and write.exception() for write in list(self._pending))

    def wait(self) -> None:
        """Returns when all is on the disk, or raises the error of a write."""
        for write in self._pending:
            write.result()
        self._pending.clear()

    def close(self) -> None:
        self._thread.shutdown()
