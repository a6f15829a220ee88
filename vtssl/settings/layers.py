"""Where each of a run's settings comes from: its preset, its starting model, its data or the user."""

from dataclasses import dataclass, field, replace
from typing import Self

from vtssl.settings.config import SCHEMA, Config
from vtssl.settings.schema import Layer, leaves, presets


@dataclass(frozen=True)
class Layers:
    """Each of preset, model, data and user wins over those before it."""

    preset: Layer
    """Every setting, with the defaults beneath the preset's own."""
    user: Layer
    model: Layer = field(default_factory=dict)
    data: Layer = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, stored: Layer | None = None) -> Self:
        """Takes `config` apart. Presets improve between releases, so a run keeps the `stored` values of its start."""
        today, given = preset_values(config.preset), leaves(config.flat())
        usual = leaves(today)
        user = {k: v for k, v in given.items() if k in config.typed or k not in usual or usual[k] != v}
        # A Config that was built by hand may lack some of its preset's options.
        options = {key: value for key, value in today.items() if isinstance(value, dict)}
        today |= {key: {n: v for n, v in own.items() if f"{key}.{n}" in given} for key, own in options.items()}
        return cls(stored if stored and stored["preset"] == config.preset else today, SCHEMA.check(user))

    def beneath_user(self) -> Layer:
        return self.preset | self.model | self.data

    def config(self) -> Config:
        merged = SCHEMA.instantiate(SCHEMA.merge(self.beneath_user(), self.user))
        return replace(merged, typed=frozenset(leaves(self.user)))

    def set_by(self) -> dict[str, str]:
        """The layer of each setting that is not left to the preset."""
        return {key: name for name in ("model", "data", "user") for key in getattr(self, name)}


def preset_values(name: str) -> Layer:
    """Every setting as today's preset has it."""
    return Config.load(name).flat() if name in presets() else Config().flat() | {"preset": name}
