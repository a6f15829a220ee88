"""Shopify's variants. An export lists a product's images and its variants side by side, but they are not pairs."""

import re
from collections.abc import Iterable
from typing import Any

from vtssl.data.sources.readers.cells import is_blank
from vtssl.data.sources.readers.column_names import plain
from vtssl.data.sources.readers.columns import Columns, Line

_OF_A_VARIANT = re.compile(r"option\dvalue|variant.*")
_NO_OPTION = "Default Title"


def has_variants(columns: Columns) -> bool:
    return "option1value" in map(plain, columns.names) and any("handle" in kind for kind in columns.ids.values())


class Variants:
    """An image has the values on which the variants that name it agree, or else those on which all of them do."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._agreed: dict[tuple[str, str], dict[str, Any]] = {}
        for line in lines:
            own = {
                name: line.cell(n) for n, name in enumerate(line.columns.names) if _OF_A_VARIANT.fullmatch(plain(name))
            }
            if own := {name: cell for name, cell in own.items() if not is_blank(cell) and cell != _NO_OPTION}:
                image = next((cell for name, cell in own.items() if plain(name).startswith("variantimage")), "")
                for key in {_key(line, ""), _key(line, image)}:
                    self._agreed[key] = {n: c for n, c in self._agreed.get(key, own).items() if own.get(n) == c}

    def applied(self, line: Line) -> Line:
        image = next(iter(line.images()), "")
        agreed = self._agreed.get(_key(line, image), self._agreed.get(_key(line, ""), {}))
        cells = [
            agreed.get(name) if _OF_A_VARIANT.fullmatch(plain(name)) else line.cell(position)
            for position, name in enumerate(line.columns.names)
        ]
        return line._replace(cells=cells)


def _key(line: Line, image: object) -> tuple[str, str]:
    handle = next((line.cell(position) for position, kind in line.columns.ids.items() if "handle" in kind), "")
    return str(handle).strip().casefold(), str(image).partition("?")[0].strip()
