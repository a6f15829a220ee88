"""Pages that need no other file, no script and no network."""

import re
from pathlib import Path
from typing import Any

import jinja2

from vtssl.console import printable
from vtssl.formats.files import atomic, check_ours

_NO_MARK = r"[^\u202a-\u202e\u2066-\u2069]"
# Right-to-left text sets off a phrase with a pair of marks. One that is not closed would turn the page's own text.
_MARKS = re.compile(rf"([\u202a\u202b]{_NO_MARK}*\u202c|[\u2066-\u2068]{_NO_MARK}*\u2069)|[\u202a-\u202c\u2066-\u2069]")
_ESCAPED = re.compile(r"[^\t\n\r -~\u2028-\u202c\u2066-\u2069]+")


def check_page(path: Path) -> None:
    check_ours(path, " · vtssl</title>")


def write_page(path: Path, template: str, **values: Any) -> Path:
    check_page(path)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vtssl.reporting"),
        autoescape=True,
        finalize=_harmless,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(**values)
    with atomic(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return path


def _harmless(value: object) -> object:
    """Spells out control codes and the marks that reverse letters, as the terminal does."""
    if hasattr(value, "__html__"):  # A macro's output, whose values have been here.
        return value
    paired = _MARKS.sub(lambda match: match[1] or "", str(value))
    return _ESCAPED.sub(lambda match: printable(match[0]), paired)
