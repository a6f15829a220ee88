"""SIGTERM and Ctrl-C during training. They cannot break off a step, but they do end a long wait for data."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from vtssl.runtime.distributed import has_launcher

# How many seconds data may still take after a signal. `accelerate launch` allows one process 5 to save, and several
# 30. Several wait longer, since they can only stop in order if all take the next step.
_GRACE_ALONE, _GRACE_TOGETHER = 1, 15


class NoDataInTime(BaseException):
    """Not an Exception, which decoding would take for a damaged image."""


class StopRequests:
    """Catches the signals while it is entered. Calling it says whether one came."""

    def __init__(self, processes: int) -> None:
        self._grace = _GRACE_ALONE if processes == 1 else _GRACE_TOGETHER
        self._first: float | None = None
        self._parent, self._is_waiting = os.getppid(), False
        self._timer: threading.Timer | None = None
        self._deadline = float("inf")
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # Python lets only the main thread handle signals.
        if threading.current_thread() is threading.main_thread():
            self._before = {n: signal.signal(n, self._on_signal) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def __call__(self) -> bool:
        # A launcher that is killed leaves its processes running, where nobody would stop them.
        return self._first is not None or (has_launcher() and os.getppid() != self._parent)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A wait for data, which raises `NoDataInTime` if it goes on after a signal."""
        self._is_waiting = True
        try:
            self._start_timer()
            yield
        finally:
            self._is_waiting, self._deadline = False, float("inf")
            if self._timer:
                self._timer.cancel()
                self._timer.join()
                self._timer = None

    def _on_signal(self, number: int, _frame: object) -> None:
        now = time.monotonic()
        if now >= self._deadline:
            self._deadline = float("inf")
            raise NoDataInTime
        # A launcher repeats its signal at once. Ctrl-C a while later is someone who will not wait.
        if number == signal.SIGINT and self._first is not None and now - self._first > 3:
            raise KeyboardInterrupt
        self._first = self._first or now
        self._start_timer()

    def _start_timer(self) -> None:
        """Only another signal can interrupt a read that blocks."""
        if self._is_waiting and self._first is not None and self._timer is None and hasattr(signal, "pthread_kill"):
            self._deadline = time.monotonic() + self._grace
            self._timer = threading.Timer(self._grace, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))
            self._timer.start()
