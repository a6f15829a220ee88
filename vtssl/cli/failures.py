"""How a command ends when it does not succeed: with one line, and after its partial files are removed."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vtssl.console import printable_lines
from vtssl.errors import Error, InputError, first_line, is_out_of_memory, is_write_failure


class _Terminated(KeyboardInterrupt):
    pass


def exit_code_of(command: Callable[[], int]) -> int:
    try:
        with _unwinding_on_sigterm():
            return command()
    except KeyboardInterrupt as interrupt:
        return 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except Exception as error:
        if (known := _explained(error)) is None:
            raise
        print(printable_lines(f"vtssl: {known}"), file=sys.stderr)
        return known.exit_code


def _explained(error: BaseException) -> Error | None:
    # Readers and loaders take any failure of a library for a sign of a damaged file.
    if is_out_of_memory(error.__context__ if isinstance(error, InputError) else error):
        return Error("Out of memory. Close other programs, or use less data, a smaller model or a larger machine.")
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return Error(str(error))
    return Error(f"A file cannot be written ({first_line(error)}). Make room.") if is_write_failure(error) else None


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM an exception, as Ctrl-C is. Not among several processes, since one that waits would not see it."""
    if threading.current_thread() is not threading.main_thread() or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        yield
        return

    def unwind(_number: int, _frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one would break off the cleaning up.
        raise _Terminated

    before = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
