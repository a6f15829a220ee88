"""Text files and JSON, with limits on their size and errors that name the remedy."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vtssl.data.sources.listing import MAX_ROWS, check_rows
from vtssl.errors import InputError

MAX_ROW = 1_000_000


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yields a file's lines, each with its line end, which is always a newline."""
    with _decoding(path, encoding), path.open(encoding=encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), start=1):
            if len(line) > MAX_ROW:
                raise InputError(f"{path}, line {number} has more than {MAX_ROW:,} characters.")
            yield _text(line)


def check_lines(path: Path) -> None:
    """Refuses a manifest with too many lines, which are counted far faster than they are read."""
    lines = -1  # The header.
    with _decoding(path, ""), path.open("rb") as file:
        while path.stat().st_size > MAX_ROWS and (block := file.read(2**20)):
            check_rows(path, lines := lines + block.count(b"\n"), "lines")


def read_text(path: Path, encoding: str) -> str:
    with _decoding(path, encoding):
        return _text(path.read_text(encoding))


def parse_json(text: str | bytes, where: object, **options: Any) -> Any:
    try:
        return json.loads(text, strict=False, **options)
    except RecursionError:
        raise InputError(f"{where} is nested hundreds of levels deep, which no manifest needs.") from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from error


def _text(text: str) -> str:
    # UTF-16 without its mark passes for UTF-8, with a NUL beside every letter.
    if "\0" in text:
        raise UnicodeError
    return text.removeprefix("\ufeff")


@contextmanager
def _decoding(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8, or set data.encoding, such as cp1252 or utf-16."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from None
