"""Nested entries as flat rows, in which a field is a column that is named by its path, such as data.image."""

from collections.abc import Iterator, Mapping
from typing import Any

_DEEPEST = 8


def flattened(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """A path that leads through a list has a list of values. A chat's turns go under their speakers' names."""
    if not any(map(_is_nested, entry.values())):
        return entry
    found: dict[str, list[Any]] = {}
    for key, value in entry.items():
        for path, leaf in _leaves(key, value, _DEEPEST):
            found.setdefault(path, []).append(leaf)
    return {path: own[0] if len(own) == 1 else _joined(own) for path, own in found.items()}


def _is_nested(value: Any) -> bool:
    inner = value[0] if isinstance(value, list) and value else value
    # Hugging Face keeps an image as its bytes and its path.
    return isinstance(inner, dict) and not ("bytes" in inner and inner.keys() <= {"bytes", "path"})


def _leaves(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if not (depth and _is_nested(value)):
        yield path, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(f"{path}.{key}", inner, depth - 1)
    else:
        for item in value:
            about = item if isinstance(item, dict) else {}
            speaker = about.get("role") or about.get("from")
            # Label Studio exports the annotations that were skipped too.
            if not about.get("was_cancelled"):
                yield from _leaves(f"{path}.{speaker}" if isinstance(speaker, str) else path, item, depth - 1)


def _joined(values: list[Any]) -> list[Any]:
    # Parquet gives every item of a list the fields of all, as nulls.
    return [item for value in values for item in (value if isinstance(value, list) else [value]) if item is not None]
