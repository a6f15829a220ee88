"""Pages that need no other file, no script and no network."""

from pathlib import Path
from typing import Any

import jinja2

from vtssl.files import atomic, check_ours


def check_page(path: Path) -> None:
    check_ours(path, " · vtssl</title>")


def write_page(path: Path, template: str, **values: Any) -> Path:
    check_page(path)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vtssl.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(**values)
    with atomic(path) as partial:
        # A caption from JSON can hold half of an emoji.
        partial.write_text(page, encoding="utf-8", errors="replace")
    return path
