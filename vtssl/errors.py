"""Failures that vtssl can explain. The commands print them with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class Error(Exception):
    """The message names the cause and the remedy."""

    exit_code = 1


class InputError(Error):
    """A setting, a file or an argument is wrong."""

    exit_code = 2


class Interrupted(Error):
    """A signal stopped training, after a checkpoint."""

    exit_code = 130


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(f"This needs {error.name}. Install it: pip install 'vtssl[{name}]'") from None
