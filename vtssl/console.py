"""Progress and warnings. They go to standard error, which leaves standard output to results."""

import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Self, TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")

log = logging.getLogger("vtssl")

_SECONDS_BETWEEN_LINES = 30
# Control codes, halves of surrogate pairs, and the marks that reverse the text after them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069\ufffe\uffff]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Goes quiet. rich would exit, before a run whose launcher was killed has saved."""
        self.quiet = True


class _TimeLeft(progress.ProgressColumn):
    def render(self, task: progress.Task) -> str:
        return str(timedelta(seconds=round(task.finished_time or 0))) if task.finished else _time_left(task)


def _time_left(task: progress.Task) -> str:
    seconds = task.fields["left"] or task.time_remaining
    return "" if seconds is None else f"{timedelta(seconds=round(seconds))} left"


class Bar:
    """A progress bar on a terminal; elsewhere, as in a cluster's log, a line now and then."""

    def __init__(self, title: str, total: int | None, *, done: int = 0, show: bool = True) -> None:
        # `accelerate launch` passes standard error on through a pipe, even on a terminal.
        piped_to_a_terminal = "ACCELERATE_MIXED_PRECISION" in os.environ and sys.stdout.isatty()
        console = _Console(stderr=True, force_jupyter=False, force_terminal=piped_to_a_terminal or None)
        self._title = title
        self._lines = show and not console.is_terminal
        self._last_line = time.monotonic()
        self._progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            _TimeLeft(),
            console=console,
            disable=not (show and console.is_terminal),
            redirect_stdout=False,
            speed_estimate_period=300,
        )
        self._task = self._progress.add_task(printable(title), total=total, completed=done, status="", left=None)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:  # Older releases of rich print an empty line even then.
            self._progress.stop()

    def advance(self, amount: int = 1, status: str = "", left: float | None = None) -> None:
        """`left` is the number of seconds still to go, if the caller knows better than the recent speed."""
        self._progress.update(self._task, advance=amount, status=status, left=left)
        if self._lines and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            task = self._progress.tasks[0]
            parts = [self._title, f"{task.completed}/{task.total or '?'}", status, _time_left(task)]
            log.info("  ".join(filter(None, parts)))


def track(items: Iterable[T], title: str, total: int | None, *, show: bool = True) -> Iterator[T]:
    with Bar(title, total, show=show) as bar:
        for item in items:
            yield item
            bar.advance()


@contextmanager
def printing_messages() -> Iterator[None]:
    """Prints vtssl's log to standard error, as its commands do. As a library it leaves that to the program."""
    handler = _Messages()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def printing_in_notebooks() -> Iterator[None]:
    """A notebook has no progress bar and seldom sets up logging, so a long call would show nothing."""
    with printing_messages() if "ipykernel" in sys.modules and not log.hasHandlers() else nullcontext():
        yield


def say_next(*words: object) -> None:
    """Ends a command by saying which to run next."""
    log.info(f"Next: vtssl {shlex.join(map(str, words))}")


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Not a StreamHandler: a progress bar swaps sys.stderr, to print above itself.
        # The pipe breaks when a launcher is killed, and the run has yet to save.
        with suppress(BrokenPipeError):
            if record.levelno >= logging.WARNING:
                print(f"Warning: {record.getMessage()}", file=sys.stderr)
            elif is_main_process():
                print(record.getMessage(), file=sys.stderr)


def printable(line: str) -> str:
    """Escapes what cannot be printed, since a file name can hold a terminal's control codes."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], line)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _escaped(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable_lines(record.getMessage()), None
    return True


# On the logger and not on our handler, since Python's own prints warnings to the terminal too.
log.addFilter(_escaped)
