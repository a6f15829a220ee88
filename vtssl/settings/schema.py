"""Presets, YAML files and overrides, each read as a layer: a dictionary from dotted keys to values."""

import ast
import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cached_property
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from vtssl.errors import InputError, did_you_mean

Layer = dict[str, Any]

DEFAULT_PRESET = "coco"

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
}


def presets(inside: str = ".") -> dict[str, Path]:
    folder = Path(str(resources.files("vtssl.configs")), inside)
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """What a YAML file holds. An error in the block names the file."""
    try:
        with path.open("rb") as file:
            yield yaml.load(file, _Loader)
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{path}: {error}") from None


class Schema:
    """Reads layers for a dataclass whose fields are values, or sections of values."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._sections: dict[str, Any] = {f.name: f.type for f in fields(root) if is_dataclass(f.type)}
        self.types: dict[str, Any] = {f.name: f.type for f in fields(root) if f.name not in self._sections}
        for name, section in self._sections.items():
            self.types |= {f"{name}.{f.name}": f.type for f in fields(section)}

    @cached_property
    def _parser(self) -> ArgumentParser:
        parser = ArgumentParser(exit_on_error=False)
        for key, kind in self.types.items():
            parser.add_argument(f"--{key}", type=kind)
        return parser

    @cached_property
    def help(self) -> dict[str, str]:
        """Each setting's docstring."""
        modules = {sys.modules[section.__module__] for section in (self._root, *self._sections.values())}
        source = "".join(map(inspect.getsource, modules))
        classes = {node.name: node.body for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
        return {
            f"{name}.{ast.unparse(node.target)}".lstrip("."): ast.literal_eval(below.value)
            for name, section in {"": self._root, **self._sections}.items()
            for node, below in itertools.pairwise(classes[section.__name__])
            if isinstance(node, ast.AnnAssign) and isinstance(below, ast.Expr)
        }

    def title(self, section: str) -> str:
        return self._sections.get(section, self._root).__doc__

    def placeholder(self, key: str) -> str:
        kind = self.types[key]
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
        if get_origin(kind) is Literal:
            return "|".join(map(str, get_args(kind)))
        return {int: "N", float: "X", bool: "true|false", str: "TEXT"}.get(kind, "{NAME: VALUE}")

    def read(self, source: str | Path) -> Layer:
        """What a file or a preset itself sets, without the preset beneath it."""
        if Path(source).is_file():
            return self.read_file(Path(source))
        if str(source) not in presets():
            raise InputError(
                f"{source} is neither a settings file nor a preset. The presets are {', '.join(presets())}."
            )
        return self.read_file(presets()[str(source)]) | {"preset": str(source)}

    def read_file(self, path: Path) -> Layer:
        with reading(path) as values:
            if not isinstance(values, dict | None):
                raise InputError("expected settings, one a line, such as `seed: 1`.")
            return self.check(values or {})

    def check(self, values: Mapping[str, Any]) -> Layer:
        """Nested or dotted settings as a layer, with unknown keys and wrong types refused."""
        layer: Layer = {}
        for key, value in self.flatten(values).items():
            parent, _, option = key.rpartition(".")
            if get_origin(self.types.get(parent)) is dict:
                key, value = parent, {option: value}
            layer = self.merge(layer, {key: self._convert(key, value)})
        return layer

    def check_flag(self, key: str, text: str) -> Layer:
        """An option has no declared type, so its text is read as YAML."""
        if dict not in (get_origin(self.types.get(name)) for name in (key, key.rpartition(".")[0])):
            if key not in self.types:
                raise self.unknown(key)
            return self.check({key: text})
        try:
            return self.check({key: yaml.load(text, _Loader)})
        except yaml.YAMLError:
            raise InputError(f"{key} is {text!r}, which is not a YAML value.") from None

    def flatten(self, values: Mapping[str, Any]) -> Layer:
        flat: Layer = {}
        for name, value in values.items():
            if name in self._sections and not isinstance(value, Mapping | None):
                raise InputError(f"{name} is a section, whose settings go indented on the lines below it.")
            inner = (value or {}).items() if name in self._sections else [(None, value)]
            for key, item in inner:
                dotted = str(name) if key is None else f"{name}.{key}"
                if dotted in flat:
                    raise InputError(f"{dotted} is set twice. Keep one.")
                flat[dotted] = item
        return flat

    @staticmethod
    def merge(below: Layer, above: Layer) -> Layer:
        """`above` wins. Dictionaries of options merge key by key."""
        options = {k: below[k] | v for k, v in above.items() if isinstance(v, dict) and k in below}
        return below | above | options

    def build(self, layer: Layer) -> Any:
        """The dataclass for `layer`, on top of the preset that it names."""
        name = layer.get("preset", DEFAULT_PRESET)
        return self.instantiate(self.merge(self._with_bases(name), layer))

    def instantiate(self, layer: Layer) -> Any:
        values = {key: value for key, value in layer.items() if "." not in key}
        for name, section in self._sections.items():
            own = {k.partition(".")[2]: v for k, v in layer.items() if k.startswith(f"{name}.")}
            values[name] = section(**own)
        return self._root(**values)

    def unknown(self, key: str) -> InputError:
        same_name = [known for known in self.types if known.endswith(f".{key.rpartition('.')[2]}")]
        hint = did_you_mean(key, same_name) or did_you_mean(key, self.types)
        hint = hint or (f" Did you mean {' or '.join(same_name)}?" if same_name else "")
        return InputError(f"There is no setting {key}.{hint or ' `vtssl pretrain --help` lists them.'}")

    def _with_bases(self, name: str) -> Layer:
        if name not in presets():
            raise InputError(f"There is no preset {name}. The presets are {', '.join(presets())}.")
        layer = self.read_file(presets()[name])
        return self.merge(self._with_bases(layer["preset"]), layer) if "preset" in layer else layer

    def _convert(self, key: str, value: Any) -> Any:
        if key not in self.types:
            raise self.unknown(key)
        kind = self.types[key]
        takes_text = kind in (str, str | None)
        if isinstance(value, PathLike) or (takes_text and type(value) is int):
            value = str(value)
        wrong = InputError(f"{key} is {value!r}, but must be {_describe(kind)}.")
        if value == "" or (value is None and type(None) not in get_args(kind)):
            raise wrong
        if takes_text and isinstance(value, str) and value != "null":
            return value  # jsonargparse would read it as YAML, in which "#1" is a comment.
        try:
            return self._parser.parse_object({key: value}, defaults=False)[key]
        except ArgumentError:
            raise wrong from None


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    if get_origin(kind) is dict:
        return "a mapping, such as {name: value}"
    return _TYPE_NAMES.get(kind) or " or ".join(map(_describe, get_args(kind)))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key: PyYAML would silently drop the first of two `train:` sections."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise InputError(f"{key.value} appears again on line {key.start_mark.line + 1}. Join the two.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, in which 1e-3 is text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d[eE][-+]?\d+$"), "-+.0123456789")
