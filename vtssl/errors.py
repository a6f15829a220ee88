"""Failures that vtssl can explain. The commands print them with no traceback."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Error(Exception):
    """The base of all of vtssl's errors. The message names the cause and the remedy."""

    exit_code = 1


class InputError(Error):
    """A setting, a file or an argument is wrong."""

    exit_code = 2


class CannotScore(InputError):
    """The data turns out not to allow an evaluation. `vtssl evaluate` says so, and goes on with the others."""


class TooFewLeft(InputError):
    """The model has trained on nearly all that could be held out or scored."""


class Interrupted(Error):
    """A signal stopped training, after a checkpoint."""

    exit_code = 130


class UnknownName(InputError, KeyError, AttributeError, TypeError):
    """A mistyped name in a Python call. It is also each error that Python would raise, so that `hasattr` works."""

    __str__ = Exception.__str__


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    close = get_close_matches(str(word), list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def unknown(what: str, name: object, choices: Iterable[str]) -> UnknownName:
    choices = [choice for choice in choices if not choice.startswith("_")]
    listed = f" There are: {', '.join(choices)}." if len(choices) <= 12 else ""
    return UnknownName(f"{what} {name!r}.{did_you_mean(name, choices) or listed}")


def checks_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a public function answer a mistyped keyword argument with the nearest name."""
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]

    @wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        if mistyped := keywords.keys() - names:
            raise unknown(f"{function.__qualname__.removesuffix('.__init__')} has no argument", min(mistyped), names)
        return function(*arguments, **keywords)

    return checked


def first_line(error: BaseException) -> str:
    """The first line of another library's error, shortened so that it can be quoted."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch reports a failed allocation as a RuntimeError, and safetensors and ONNX Runtime with types of their own."""
    marks = ("allocate memory", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError) or (not isinstance(error, Error) and any(map(str(error).__contains__, marks)))


def is_write_failure(error: BaseException) -> bool:
    """tokenizers and safetensors report a full disk with types of their own."""
    return isinstance(error, OSError) or "os error" in str(error)


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(f"This needs {error.name}. Install it: pip install 'vtssl[{name}]'") from None
