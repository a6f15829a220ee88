"""YAML as settings files and sweep files use it."""

import re
from typing import IO, Any

import yaml

from vtssl.errors import InputError, first_line

_MOST_VALUES = 100_000


def load_yaml(source: str | IO[bytes]) -> Any:
    try:
        return yaml.load(source, _Loader)
    except RecursionError:
        raise yaml.YAMLError("it is nested hundreds of levels deep, or holds itself. Check its brackets.") from None
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        # As for the date 2020-13-45, or for !!int x.
        raise yaml.YAMLError(f"a value is not what it looks like ({first_line(error)}). Put it in quotes.") from None


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key. PyYAML would silently drop the first of two `train:` sections."""

    def construct_document(self, node: yaml.Node) -> Any:
        if _size(node, {}) > _MOST_VALUES:
            raise yaml.YAMLError(f"it has more than {_MOST_VALUES:,} values, counting each use of an alias.")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise InputError(f"{key.value} appears again on line {key.start_mark.line + 1}. Join the two.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    if node not in known:
        inner = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
        known[node] = 1 if isinstance(node, yaml.ScalarNode) else 1 + sum(_size(part, known) for part in inner)
    return known[node]


# PyYAML follows YAML 1.1, in which 1e-3 is text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d[eE][-+]?\d+$"), "-+.0123456789")
