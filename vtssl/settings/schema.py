"""Presets, YAML files and overrides, each read as a layer: a dictionary from dotted keys to values."""

import ast
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from importlib import resources
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from vtssl.errors import InputError, did_you_mean
from vtssl.formats import upgrade
from vtssl.registry import TERMS
from vtssl.settings.rules import Rule
from vtssl.settings.yaml_files import load_yaml

Layer = dict[str, Any]

DEFAULT_PRESET = "coco"
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def presets(inside: str = ".") -> dict[str, Path]:
    folder = Path(str(resources.files("vtssl.configs")), inside)
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Yields the content of a YAML file. An error in the block names the file."""
    try:
        with path.open("rb") as file:
            yield load_yaml(file)
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{path}: {error}") from None


def leaves(layer: Layer) -> Layer:
    """A layer with each option under a key of its own, such as image.options.depth."""
    options = {f"{key}.{n}": v for key, value in layer.items() if isinstance(value, dict) for n, v in value.items()}
    return {key: value for key, value in layer.items() if not isinstance(value, dict)} | options


class Schema:
    """Reads and checks layers for a dataclass whose fields are settings, or sections of settings."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._sections: dict[str, Any] = {f.name: f.type for f in fields(root) if is_dataclass(f.type)}
        every = {f.name: f for f in fields(root) if f.name not in (*self._sections, "typed")}
        every |= {f"{name}.{f.name}": f for name, section in self._sections.items() for f in fields(section)}
        self.types = {key: _alternatives(f.type) for key, f in every.items()}
        self.rules: dict[str, Rule] = {key: f.metadata.get("rule", Rule()) for key, f in every.items()}
        for key, (kind, *_) in self.types.items():
            if get_origin(kind) is Literal:
                self.rules[key] = replace(self.rules[key], choices=get_args(kind))
        self._mappings = {key for key, (kind, *_) in self.types.items() if get_origin(kind) is dict}

    @cached_property
    def help(self) -> dict[str, str]:
        """Each setting's docstring, which Python keeps only in the source. A term's weight may go without one."""
        modules = {sys.modules[section.__module__] for section in (self._root, *self._sections.values())}
        source = "".join(map(inspect.getsource, modules))
        classes = {node.name: node.body for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
        return {f"objective.{name}": f"The weight of the {term.title.lower()}." for name, term in TERMS.items()} | {
            f"{name}.{ast.unparse(node.target)}".lstrip("."): ast.literal_eval(below.value)
            for name, section in {"": self._root, **self._sections}.items()
            for base in section.__mro__
            for node, below in itertools.pairwise(classes.get(base.__name__, ()))
            if isinstance(node, ast.AnnAssign) and isinstance(below, ast.Expr)
        }

    def title(self, section: str) -> str:
        return self._sections.get(section, self._root).__doc__

    def placeholder(self, key: str) -> str:
        plain = {int: "N", float: "X", bool: "true|false", str: "TEXT"}.get(self.types[key][0], "{NAME: VALUE}")
        return "|".join(map(str, self.rules[key].choices)) or plain

    def read(self, source: str | Path) -> Layer:
        """What a file or a preset itself sets, without the preset beneath it."""
        if Path(source).is_file():
            path = Path(source)
            is_stored = path.name == "config.yaml" and path.with_name("run.json").exists()
            return self.read_file(path, upgrade.settings) if is_stored else self.read_file(path)
        if str(source) not in presets():
            raise InputError(
                f"{source} is neither a settings file nor a preset.{did_you_mean(source, presets())} "
                f"The presets are {', '.join(presets())}."
            )
        return self.read_file(presets()[str(source)]) | {"preset": str(source)}

    def read_file(self, path: Path, upgraded: Callable[[Layer], Layer] = dict) -> Layer:
        with reading(path) as values:
            if not isinstance(values, dict | None):
                raise InputError("expected settings, one a line, such as `seed: 1`.")
            return self.check(upgraded(self.flatten(values or {})))

    def check(self, values: Mapping[str, Any]) -> Layer:
        """Nested or dotted settings as a layer, with unknown keys and wrong types refused."""
        if not isinstance(values, Mapping):
            raise InputError(f'Settings go in a dictionary, such as {{"train.epochs": 3}}, not {values!r}.')
        layer: Layer = {}
        for key, value in self.flatten(values).items():
            parent, _, option = key.rpartition(".")
            if parent in self._mappings:
                key, value = parent, {option: value}
            layer = self.merge(layer, {key: self._convert(key, value)})
        return layer

    def check_flag(self, key: str, text: str) -> Layer:
        """A flag as a layer. An option has no declared type, so its text is read as YAML."""
        if not self._mappings & {key, key.rpartition(".")[0]}:
            if key not in self.types:
                raise self.unknown(key)
            return self.check({key: text})
        try:
            return self.check({key: load_yaml(text)})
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
        """Joins two layers, of which `above` wins. Dictionaries of options merge key by key."""
        options = {k: below[k] | v for k, v in above.items() if isinstance(v, dict) and k in below}
        return below | above | options

    def build(self, layer: Layer, typed: Iterable[str] = ()) -> Any:
        """The dataclass for `layer`, on top of the preset that it names. `typed` are the keys that a user gave."""
        name = layer.get("preset", DEFAULT_PRESET)
        built = self.instantiate(self.merge(self._with_bases(name), layer) | {"preset": name})
        return replace(built, typed=frozenset(typed))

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
        return InputError(f"There is no setting {key}.{hint or ' `vtssl pretrain --help-all` lists them.'}")

    def _with_bases(self, name: str) -> Layer:
        if name not in presets():
            raise InputError(f"There is no preset {name}. The presets are {', '.join(presets())}.")
        layer = self.read_file(presets()[name])
        return self.merge(self._with_bases(layer["preset"]), layer) if "preset" in layer else layer

    def _convert(self, key: str, value: Any) -> Any:
        if key not in self.types:
            raise self.unknown(key)
        (kind, *null), choices = self.types[key], self.rules[key].choices
        if list[str] in null:
            if (listed := _as_list(key, value)) is not None:
                return listed
            null.remove(list[str])
        kind, parsed = type(next(iter(choices))) if choices else get_origin(kind) or kind, value
        if kind is str and (isinstance(value, PathLike) or type(value) is int):
            parsed = str(value)
        # Text stays as it was typed: as YAML, "#1" would be a comment.
        elif isinstance(value, str) and value.strip() and (kind is not str or (null and (choices or value == "null"))):
            with suppress(yaml.YAMLError, ValueError):
                # YAML 1.1 would read 010 as eight.
                parsed = int(value) if value.isdecimal() else load_yaml(value)
        if parsed is None and null:
            return None
        if choices and parsed in tuple(choices):
            return kind(parsed)
        accepted: Any = {int: Integral, float: Real, dict: Mapping}.get(kind, kind)
        if not isinstance(parsed, accepted) or parsed == "" or isinstance(parsed, bool) != (kind is bool):
            names = [*choices] or [_TYPE_NAMES.get(kind, "a mapping, such as {name: value}")]
            raise InputError(f"{key} is {value!r}, but must be {' or '.join(map(str, names + ['null'] * len(null)))}.")
        if isinstance(parsed, int) and abs(parsed) >= 2**63:
            raise InputError(f"{key} is far too large.")
        return kind(parsed)


def _as_list(key: str, value: Any) -> list[str] | None:
    """For a setting that takes a text or a list of them. A flag gives a list as JSON or Python writes it."""
    if isinstance(value, Mapping):
        raise InputError(f"{key} begins with a brace, so YAML needs quotes around it.")
    if isinstance(value, str) and re.match(r"\s*\[\s*[\"']", value):
        with suppress(yaml.YAMLError):
            value = load_yaml(value)
    if not isinstance(value, list | tuple):
        return None
    if not (value and all(isinstance(item, str) for item in value)):
        raise InputError(f"{key} is {value!r}, but must be a list of texts, each in quotes.")
    return list(value)


def _alternatives(kind: Any) -> tuple[Any, ...]:
    """A setting's type, followed by NoneType if it may be null."""
    return get_args(kind) if type(None) in get_args(kind) else (kind,)
