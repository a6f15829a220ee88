"""Presets improve between releases, but a run keeps the preset values that it started with."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

from vtssl.settings.config import SCHEMA, Config
from vtssl.settings.schema import AS_IN_VERSION_1, Layer, leaves, presets


def preset_values(name: str) -> Layer:
    """Every setting as today's preset has it."""
    return Config.load(name).flat() if name in presets() else Config().flat() | {"preset": name}


@cache
def version_1_values(name: str) -> Layer:
    """Every setting as the preset had it before runs recorded this themselves."""
    stored = yaml.safe_load(Path(__file__).with_name("version-1-presets.yaml").read_bytes())
    return stored["defaults"] | stored["presets"].get(name, {}) | AS_IN_VERSION_1


def on_preset(config: Config, earlier: Layer) -> Config:
    """`config` as it would be if its preset still had the `earlier` values. What the user set stays."""
    now = leaves(preset_values(config.preset))
    if earlier["preset"] != config.preset or leaves(earlier) == now:
        return config
    own = {k: v for k, v in leaves(config.flat()).items() if k in config._typed or k not in now or now[k] != v}
    merged = SCHEMA.instantiate(SCHEMA.merge(earlier, SCHEMA.check(own)))
    object.__setattr__(merged, "_typed", frozenset(own))
    return merged


def changed(config: Config, changes: Layer) -> Config:
    """A copy with `changes`, which remembers what the user set."""
    copy = SCHEMA.instantiate(config.flat() | changes)
    object.__setattr__(copy, "_typed", config._typed.union(changes))
    return copy


def deciding_settings(config: Config) -> dict[str, Any]:
    """The settings that make a run a different run, apart from its length."""
    return {key: value for key, value in config.flat().items() if SCHEMA.rules[key].resume == "fixed"}
