"""A sweep's file, and the cells that it stands for. Every cell's settings are checked before any runs."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vtssl.errors import InputError, did_you_mean
from vtssl.registry import EVALUATIONS
from vtssl.seeds import stable_hash
from vtssl.settings.config import SCHEMA, Config
from vtssl.settings.schema import Layer, leaves, presets, reading
from vtssl.settings.sections import Train

DESCRIPTION = "sweep.json"

_KEYS: dict[str, type] = {
    "title": str,
    "seeds": list,
    "panels": dict,
    "settings": dict,
    "measure": list,
    "variants": dict,
    "grid": dict,
    "curve": list,
}
_KINDS: dict[type, str] = {str: "text", list: "a list in brackets", dict: "names with their values"}
_OF_THE_WHOLE = ("title", "seeds", "panels")
_MOST_CELLS = 5000


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    panel: str
    variant: str
    point: Layer
    config: Config
    measure: Sequence[str]
    """The metrics to record, such as neighbours.top1: a file of eval/, and a key of that file."""
    curve: Sequence[int]
    split: str = "val"

    @property
    def epochs(self) -> list[int]:
        """The epochs after which the run is evaluated."""
        last = self.config.train.epochs
        return sorted({epochs for epochs in self.curve if epochs < last} | {last})

    @property
    def label(self) -> str:
        return label(self.variant, self.point)

    @property
    def folder(self) -> Path:
        names = (re.sub(r"[^a-z0-9]+", "-", name.lower())[:60].strip("-") for name in (self.panel, self.label))
        # Labels that differ only in punctuation, or late, must not share a folder.
        unique = f"{stable_hash(self.panel, self.label):x}"[-6:]
        return Path("-".join(filter(None, [*names, unique])), f"seed-{self.config.seed}")


@dataclass(frozen=True)
class Sweep:
    title: str
    cells: list[Cell]
    """The cells that were chosen to run."""
    groups: set[str]
    """The folder of each setting's seeds, including settings that were not chosen."""
    split: str = "val"

    def on_test(self) -> "Sweep":
        """The same runs, scored on the test set. Only their last weights are still there, so there are no curves."""
        cells = [replace(cell, split="test", curve=()) for cell in self.cells]
        return replace(self, title=f"{self.title}, on the test set", cells=cells, split="test")

    def results(self, out: Path) -> Path:
        """The folder of its table, plots and page."""
        return out if self.split == "val" else out / self.split


def label(variant: str, point: Mapping[str, Any]) -> str:
    return ", ".join(filter(None, [variant, *(f"{key} {value}" for key, value in point.items())]))


def read_sweep(source: str, flags: Layer, seeds: Sequence[int] | None, only: Sequence[str] | None) -> Sweep:
    """Reads a sweep by name or path. `flags` apply to every cell, and `only` names the panels or variants to run."""
    shipped = presets("sweeps")
    if not Path(source).is_file() and source not in shipped:
        raise InputError(f"{source} is neither a file nor one of the sweeps {', '.join(shipped)}.")
    path = Path(source) if Path(source).is_file() else shipped[source]
    with reading(path) as content:
        whole = _checked(content, list(_KEYS))
        shared = {key: value for key, value in whole.items() if key not in _OF_THE_WHOLE}
        own_keys = [key for key in _KEYS if key not in _OF_THE_WHOLE]
        panels = {str(name): _checked(own, own_keys) for name, own in (whole.get("panels") or {"": {}}).items()}
        every = (
            cell
            for seed in _distinct(seeds or whole.get("seeds", [0]), "seeds")
            for name, own in panels.items()
            for cell in _cells(name, shared, own, flags, seed)
        )
        if len(cells := list(itertools.islice(every, _MOST_CELLS + 1))) > _MOST_CELLS:
            raise InputError(f"it has more than {_MOST_CELLS:,} cells. Shorten its grid, or list fewer seeds.")
    names = list(dict.fromkeys(name for cell in cells for name in (cell.panel, cell.variant) if name))
    for name in only or ():
        if name not in names:
            raise InputError(f"--only names {name}, but the panels and variants are: {'; '.join(names) or 'none'}.")
    chosen = [cell for cell in cells if not only or cell.panel in only or cell.variant in only]
    roots = {Config.load(preset).data.root for preset in {cell.config.preset for cell in chosen}}
    if len(roots) > 1 and flags.keys() & {"data.root", "data.train"}:
        raise InputError("The sweep reads several data sets, and a flag names one. Choose its panels with --only.")
    return Sweep(whole.get("title", path.stem), chosen, {cell.folder.parent.name for cell in cells})


def _cells(name: str, shared: Mapping[str, Any], own: Mapping[str, Any], flags: Layer, seed: Any) -> Iterator[Cell]:
    panel = {**shared, **own}
    base = SCHEMA.merge(*(SCHEMA.check(part.get("settings", {})) for part in (shared, own)))
    measure, grid = _measures(panel.get("measure", [])), SCHEMA.flatten(panel.get("grid", {}))
    for variant, changes in (panel.get("variants") or {"": {}}).items():
        if not isinstance(changes, dict | None):
            raise InputError(f"the variant {variant} must hold settings, such as {{train.lr: 0.01}}.")
        varied = SCHEMA.check(changes or {})
        for values in itertools.product(*(_distinct(values, f"the grid's {key}") for key, values in grid.items())):
            point = dict(zip(grid, values, strict=True))
            layer = SCHEMA.merge(varied, SCHEMA.check(point))
            if twice := leaves(varied).keys() & leaves(SCHEMA.check(point)):
                raise InputError(f"both the grid and the variant {variant} set {min(twice)}.")
            if fixed := leaves(layer).keys() & leaves(flags):
                raise InputError(f"the sweep varies {min(fixed)}, so a flag cannot set it.")
            layer = SCHEMA.merge(SCHEMA.merge(base, layer), flags)
            if layer.keys() & {"out", "seed"}:
                raise InputError("a cell's folder and seed are not settings here. Use --out and seeds.")
            layer = {"train.keep_checkpoints": 1} | layer | SCHEMA.check({"seed": seed})
            config, curve = SCHEMA.build(layer, leaves(layer)), panel.get("curve", [])
            _check_curve(curve, config.train)
            yield Cell(name, str(variant), point, config, measure, curve)


def _check_curve(curve: list[Any], train: Train) -> None:
    if not all(type(epochs) is int and epochs >= 0 for epochs in curve):
        raise InputError(f"curve is {curve}, but must list whole numbers of epochs.")
    # Each point of a curve extends the run, which equals the unbroken run only if the learning rate ignores the length.
    if curve and (train.schedule != "constant" or train.warmup or train.steps is not None):
        raise InputError("a curve needs train.schedule constant, train.warmup 0, and the length as train.epochs.")


def _measures(names: list[Any]) -> list[str]:
    for name in names or [None]:
        result, _, key = str(name).partition(".")
        if result not in EVALUATIONS or not key:
            raise InputError(f"measure must list figures such as neighbours.top1, of {', '.join(EVALUATIONS)}.")
    return _distinct(names, "measure")


def _distinct(values: Any, what: str) -> list[Any]:
    if not isinstance(values, list) or not values or len(set(map(str, values))) < len(values):
        raise InputError(f"{what} must be a list in brackets, with each value once, not {values}.")
    return values


def _checked(content: Any, allowed: list[str]) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise InputError(f"expected keys such as {', '.join(allowed)}, one a line.")
    given = {key: value for key, value in content.items() if value is not None}
    for key, value in given.items():
        if key not in allowed:
            hint = did_you_mean(str(key), allowed) or f" Its keys are {', '.join(allowed)}."
            raise InputError(f"a sweep has no key {key} there.{hint}")
        if not isinstance(value, _KEYS[key]):
            raise InputError(f"{key} is {value!r}, but must be {_KINDS[_KEYS[key]]}.")
    return given
