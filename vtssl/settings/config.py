"""The settings as a whole: what is allowed, what is derived, and how they are loaded."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from vtssl.errors import InputError
from vtssl.settings.schema import DEFAULT_PRESET, Schema
from vtssl.settings.sections import Augment, Data, Head, Image, Information, Log, Objective, Probe, Text, Train, Views

MIN_TEMPERATURE = 0.01

# The lowest and highest value of each number. A setting that is None is not checked.
_RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**32 - 1),
    "data.val_share": (0, 0.9),
    "data.samples": (1, math.inf),
    "data.image_size": (8, 4096),
    "data.workers": (0, 1024),
    "data.cache_gigabytes": (0, 10_000),
    "data.max_bad_share": (0, 1),
    "augment.min_crop": (0.01, 1),
    "augment.stretch": (1, 10),
    "augment.color_jitter": (0, 1),
    "views.source_size": (8, 8192),
    "views.rotation": (0, 180),
    "views.shift": (0, 1),
    "views.hue": (0, 0.5),
    "views.jitter_share": (0, 1),
    "views.grey_share": (0, 1),
    "views.blur_share": (0, 1),
    "image.lr_scale": (0, math.inf),
    "text.lr_scale": (0, math.inf),
    "text.vocabulary_size": (300, math.inf),
    "text.max_length": (3, math.inf),
    "text.dropout": (0, 0.99),
    "head.dim": (1, math.inf),
    "objective.contrastive": (0, math.inf),
    "objective.forward": (0, math.inf),
    "objective.inverse": (0, math.inf),
    "objective.mask_share": (0.01, 1),
    "objective.temperature": (MIN_TEMPERATURE, math.inf),
    "train.batch_size": (2, math.inf),
    "train.micro_batch_size": (1, math.inf),
    "train.epochs": (0, math.inf),
    "train.steps": (0, math.inf),
    "train.lr": (0, math.inf),
    "train.warmup": (0, 1),
    "train.weight_decay": (0, math.inf),
    "train.clip_norm": (1e-6, math.inf),
    "train.validate_every": (1, math.inf),
    "train.checkpoint_every": (1, math.inf),
    "train.keep_checkpoints": (1, math.inf),
    "probe.penalty": (1e-9, math.inf),
    "probe.label_share": (1e-6, 1),
    "probe.shots": (1, math.inf),
    "information.every": (1, math.inf),
    "information.images": (100, math.inf),
}
_PATHS = ("data.root", "data.train", "data.val", "data.images", "data.cache", "probe.blanks")
_NOT_OF_THE_SOURCE = ("pairs", "hold_out", "image_size", "cache", "cache_gigabytes")
_NAMES_OR_PATHS = ("image.name", "text.name")
# A run or a file of vectors brings its weights, its shape and its vocabulary, whatever the preset says.
_BROUGHT: dict[str, dict[str, Any]] = {
    "image.name": {"image.pretrained": True, "image.small_stem": False},
    "text.name": {"text.pretrained": True, "text.vocabulary_size": None},
}


@dataclass(frozen=True)
class Config:
    """The run"""

    preset: str = DEFAULT_PRESET
    """The preset that these settings build on."""
    out: str | None = None
    """The run folder; runs/<preset> if unset."""
    seed: int = 0
    """The one seed: of new weights, order, captions, augmentation and dropout."""
    data: Data = field(default_factory=Data)
    augment: Augment = field(default_factory=Augment)
    views: Views = field(default_factory=Views)
    image: Image = field(default_factory=Image)
    text: Text = field(default_factory=Text)
    head: Head = field(default_factory=Head)
    objective: Objective = field(default_factory=Objective)
    train: Train = field(default_factory=Train)
    probe: Probe = field(default_factory=Probe)
    information: Information = field(default_factory=Information)
    log: Log = field(default_factory=Log)

    def __post_init__(self) -> None:
        values = self.flat()
        for key, (low, high) in _RANGES.items():
            value = values[key]
            if value is not None and not (math.isfinite(value) and low <= value <= high):
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise InputError(f"{key} is {value}, but must be {allowed}.")
        try:
            "".encode(self.data.encoding)
        except (LookupError, ValueError):
            raise InputError(f"data.encoding is {self.data.encoding}. Name one such as utf-8 or cp1252.") from None
        if "{}" not in self.probe.prompt:
            raise InputError("probe.prompt needs {} where the name of a class goes.")
        if self.data.pairing.has_target:
            self._check_one_tower()
        if not (self.objective.contrastive or self.objective.forward or self._inverse_weight()):
            raise InputError("Every term is off. Give objective.contrastive a weight above 0.")
        if self.has_captions and (self.objective.forward or self.views != Views()):
            raise InputError("objective.forward and views.* do not go with captions. Unset them, or set data.pairs.")
        if self.head.kind == "mlp" and self.train.micro_batch_size == 1 and not self.image.frozen_batch_norm:
            raise InputError("The BatchNorm of head.kind mlp needs more than one pair. Raise train.micro_batch_size.")
        if self.image.small_stem and self.image.pretrained and not _brings_weights(self.image.name):
            raise InputError("image.small_stem has no pretrained weights. Set image.pretrained to false.")
        if self.text.vocabulary_size and self.text.pretrained and not _brings_weights(self.text.name):
            raise InputError(
                "text.vocabulary_size learns a new vocabulary, which pretrained weights cannot read. "
                "Set it to null, or set text.pretrained to false."
            )

    @classmethod
    def load(cls, source: str | Path = DEFAULT_PRESET, overrides: Mapping[str, Any] | None = None) -> Self:
        """The settings of a preset or a YAML file, changed by `overrides` such as {"train.epochs": 3}."""
        return SCHEMA.build(SCHEMA.merge(SCHEMA.read(source), SCHEMA.check(overrides or {})))

    @property
    def has_captions(self) -> bool:
        return self.data.pairs == "caption"

    @property
    def towers(self) -> dict[str, Image | Text]:
        """The settings of those that the run has."""
        return {side: getattr(self, side) for side in self.data.pairing.sides}

    @property
    def signal(self) -> str:
        return self.data.pairing.signal

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return SCHEMA.flatten(asdict(self))

    def resolved(self) -> Self:
        """With derived defaults filled in, and paths that hold from any working directory."""
        values: dict[str, Any] = self.flat() | {"objective.inverse": self._inverse_weight()}
        values["out"] = str(Path(self.out or f"runs/{self.preset}").expanduser())
        if self.data.train is not None:
            values["data.root"] = None
        for key in _PATHS + _NAMES_OR_PATHS:
            if values[key] is None or "://" in values[key]:
                continue
            path = Path(values[key]).expanduser()
            if key in _PATHS or path.exists():
                values[key] = str(path.resolve())
            if key in _BROUGHT and _brings_weights(values[key]):
                values |= _BROUGHT[key]
        return SCHEMA.instantiate(values)

    def for_evaluation(self, overrides: Mapping[str, Any]) -> Self:
        """A run's settings with other data or another probe. The rest is fixed by its weights."""
        changes = SCHEMA.check(overrides)
        for key in changes:
            if not (for_probes(key) or key.startswith("information.")):
                raise InputError(f"{key} was fixed when the run was trained; evaluation cannot change it.")
        base = self
        if changes.keys() & {"data.root", "data.train"}:
            base = replace(self, data=Data(**{name: getattr(self.data, name) for name in _NOT_OF_THE_SOURCE}))
        return SCHEMA.instantiate(base.flat() | changes).resolved()

    def _inverse_weight(self) -> float:
        if self.objective.inverse is not None:
            return self.objective.inverse
        return 0.0 if self.image.frozen or self.data.pairing.has_target else 0.1

    def _check_one_tower(self) -> None:
        pairs, objective = self.data.pairs, self.objective
        if objective.contrastive or objective.inverse or not objective.forward or self.head.kind != "identity":
            raise InputError(
                f"data.pairs {pairs} trains one tower by L_FP alone: objective.contrastive and objective.inverse are "
                "0, objective.forward is not, and head.kind is identity. "
                f"Start from --config {self.data.pairing.preset}."
            )
        if pairs == "image_label" and self.text.name != Text.name:
            raise InputError("text.name is set, but this fine-tunes an image tower. Use --config finetune-text.")
        if pairs == "text_label" and self.image.name != Image.name:
            raise InputError("image.name is set, but this fine-tunes a text tower. Use --config finetune.")


def is_run(path: str | Path) -> bool:
    """A run folder, its model/ alone, or a checkpoint."""
    return any(Path(path, file).is_file() for file in ("run.json", "model.json"))


def _brings_weights(name: str) -> bool:
    path = Path(name).expanduser()
    return is_run(path) or path.is_file()


def names_data(key: str) -> bool:
    return key.startswith("data.") and key not in ("data.image_size", "data.pairs", "data.reduced_decoding")


def for_probes(key: str) -> bool:
    return names_data(key) or key.startswith("probe.")


SCHEMA = Schema(Config)
