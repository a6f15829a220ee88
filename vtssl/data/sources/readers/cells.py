"""What the cells of a manifest mean: texts, lists of them as programs print them, and labels."""

import ast
import datetime
import decimal
import json
import math
import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vtssl.settings.sections import Source

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED}|None|null|nan|NaN|<NA>)[,\s]*)*\]\s*", re.DOTALL)
# The first bracket must be the one that the last closes, which it is not in [new] mugs [XL].
_BRACKETED = re.compile(r"\[((?:[^\[\]]|\[[^\[\]]*\])*)\]|\{((?:[^{}]|\{[^{}]*\})*)\}")

# How programs and people write a value that is missing.
_MISSING = {"nan", "NaN", "None", "none", "null", "NULL", "NA", "N/A", "n/a", "#N/A", "<NA>", "-"}


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str | list):
        return not (cell.strip() if isinstance(cell, str) else cell)
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def field_of(cell: Any) -> str | list[str]:
    """A cell as text, so that every format gives the same. It is empty for bytes, vectors and the like."""
    if isinstance(cell, list):
        return [item.strip() for item in cell if isinstance(item, str) and item.strip()]
    if isinstance(cell, datetime.date | datetime.time | decimal.Decimal):
        return str(cell).removesuffix(" 00:00:00")
    return text_of(cell).strip() if isinstance(cell, str | int | float) else ""


def phrase_of(cell: Any) -> str:
    """A cell as a part of a caption, or as an id. A list is joined by commas, and what is missing is empty."""
    items = cell if isinstance(cell, list) else captions_in(cell) if isinstance(cell, str) else [cell]
    phrases = (" ".join(str(field_of(item)).split()) for item in items)
    return ", ".join(phrase for phrase in phrases if phrase and phrase not in _MISSING)


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    raise TypeError(f"expected text, but found a {type(value).__name__}")


def texts(cell: Any) -> list[str]:
    """The texts in a cell, which holds one or a list of them."""
    return [text_of(item) for item in cell] if isinstance(cell, list) else [text_of(cell)]


def captions_in(cell: Any) -> list[str]:
    """The same, for a list that is printed too: as JSON, as Python prints it, or as NumPy does, with no commas."""
    if isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            items = re.findall(_QUOTED, cell, re.DOTALL)
            return list(map(_unquoted, items))
    return texts(cell)


def is_printed_list(cell: str) -> bool:
    return bool(_PRINTED_LIST.fullmatch(cell))


def bracketed(cell: str) -> str | None:
    """What is inside the brackets or braces that enclose a whole cell."""
    return (found[1] or found[2] or "").strip() if (found := _BRACKETED.fullmatch(cell.strip())) else None


def label_names(cell: Any, separator: str | None) -> list[str]:
    """The labels that a cell shows by itself. A `LabelColumn` can tell more, and alone divides by default."""
    if cell is None:
        return []
    if isinstance(cell, str) and separator:
        inner = cell.strip()[1:-1] if is_printed_list(cell) else bracketed(cell)
        if inner is None:
            cell = cell if separator == Source.label_separator else re.split(f"[{re.escape(separator)}]", cell)
        elif _PRINTED_LIST.fullmatch(f"[{inner}]"):
            cell = captions_in(f"[{inner}]")
        elif "," in inner or not re.search(r"[^\d\s.]", inner):
            cell = inner.split("," if "," in inner else None)
    else:
        cell = captions_in(cell)
    names = [re.sub(r"^(\d+)\.0?$", r"\1", name.strip()) for name in texts(cell) if name.strip()]
    if len(names) > 2 and set(names) <= {"0", "1"}:
        raise TypeError("the labels are a row of 0 and 1. List the names of an image's classes instead")
    return names


def plain_value(value: Any, classes: Sequence[str] | None = None) -> Any:
    """A value as a manifest would hold it. `classes` are the names of a ClassLabel, in which -1 means no label."""
    value = value.tolist() if getattr(value, "ndim", 2) < 2 else value
    if classes and isinstance(value, int | list):
        numbers = [n for n in (value if isinstance(value, list) else [value]) if n is not None and n != -1]
        if not all(isinstance(number, int) and 0 <= number < len(classes) for number in numbers):
            raise TypeError(f"the label is {value}, but the data set names only the classes 0 to {len(classes) - 1}")
        return [classes[number] for number in numbers]
    return [_plain_path(item) for item in value] if isinstance(value, list | tuple) else _plain_path(value)


def _plain_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _unquoted(item: str) -> str:
    # JSON first, since only it knows \/ and joins the two halves of an emoji.
    with suppress(ValueError):
        return json.loads(item, strict=False)
    return ast.literal_eval(item.replace("\n", r"\n"))
