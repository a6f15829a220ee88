"""`Config`: all the settings of a run, the checks that involve several of them, and the values derived from them."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from vtssl.errors import InputError, checks_arguments
from vtssl.registry import DISTILLATION, TASKS, TERMS, TaskEntry
from vtssl.settings.rules import Section, setting
from vtssl.settings.schema import DEFAULT_PRESET, Schema, leaves
from vtssl.settings.sections import (
    Augment,
    Data,
    Decoder,
    Head,
    Image,
    Information,
    Log,
    Objective,
    Probe,
    Text,
    Train,
    Views,
)

# A run or a file of vectors brings its weights, its architecture and its vocabulary, whatever the preset says.
_BROUGHT: dict[str, dict[str, Any]] = {
    "image.name": {"image.pretrained": True, "image.small_stem": False},
    "text.name": {"text.pretrained": True, "text.vocabulary_size": None},
}


@dataclass(frozen=True)
class Config(Section):
    """The run"""

    preset: str = setting(DEFAULT_PRESET, resume="free")
    """The preset that these settings build on."""
    out: str | None = setting(None, resume="free", common=True)
    """The run folder. If unset, it is runs/<preset>."""
    seed: int = setting(0, within=(0, 2**32 - 1), common=True)
    """The random seed for new weights, the order of the data, augmentation and dropout."""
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
    init: str | None = setting(None, path="if_exists", common=True)
    """A model to start from, with its heads: a CLIP, SigLIP or open_clip model by hub name or folder, or a run."""
    device: Literal["auto", "cpu", "cuda", "mps"] = setting("auto", resume="warns", evaluation="free", common=True)
    """Where to compute. auto takes a GPU if there is one, but trains on the CPU of a Mac. Another must be present."""
    decoder: Decoder = field(default_factory=Decoder)
    teacher: str | None = setting(None, path="if_exists")
    """A run or a published model whose embeddings the towers learn. image.name teacher takes over its image tower."""

    # The keys that the user gave, even if with the preset's own value. `Layers` puts them on top of all else.
    typed: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for key, value in self.flat().items():
            SCHEMA.rules[key].check(key, value)
        try:
            "".encode(self.data.encoding)
        except (LookupError, ValueError):
            raise InputError(f"data.encoding is {self.data.encoding}. Name one such as utf-8 or cp1252.") from None
        if "{}" not in self.probe.prompt:
            raise InputError("probe.prompt needs {} where the name of a class goes.")
        self._check_task()
        self._check_together()
        self._check_teacher()

    def _check_task(self) -> None:
        if not self.task.encodes_signal and (self.weights.keys() != {"forward"} or self.head.kind != "identity"):
            raise InputError(
                f"data.pairs {self.data.pairs} trains one tower with the forward-predictive term alone, so "
                "objective.forward must be the only weight above 0, and head.kind must be identity. "
                f"Start from --config {self.task.preset}."
            )
        if self.task.has_retrieval and self.views != Views():
            raise InputError("The settings views.* do not go with captions. Unset them, or set data.pairs.")

    def _check_together(self) -> None:
        if self.data.caption_template and self.data.caption_column:
            raise InputError("data.caption_template takes the place of data.caption_column. Set only one of them.")
        if self.decoder.name and not self.writes_captions:
            raise InputError("decoder.name has no effect unless captions are predicted. Set --objective.forward 1.")
        if self.objective.bound == "sigmoid" and self.objective.negatives == "both_views":
            raise InputError("objective.bound sigmoid scores each X against each S. Set objective.negatives both_ways.")
        if self.head.kind == "mlp" and self.train.micro_batch_size == 1 and not self.image.frozen_batch_norm:
            raise InputError("The BatchNorm of head.kind mlp needs more than one pair. Raise train.micro_batch_size.")
        if self.image.small_stem and self.image.pretrained and not _brings_weights(self.image.name):
            raise InputError("image.small_stem has no pretrained weights. Set image.pretrained to false.")
        if self.text.vocabulary_size and self.text.pretrained and not _brings_weights(self.text.name):
            raise InputError(
                "text.vocabulary_size learns a new vocabulary, which pretrained weights cannot read. "
                "Set it to null, or set text.pretrained to false."
            )

    def _check_teacher(self) -> None:
        if (self.teacher or self.data.unpaired) and not self.objective.distillation:
            key = "teacher" if self.teacher else "data.unpaired"
            raise InputError(f"{key} has no effect while objective.distillation is 0. Start from --config distill.")
        if not self.objective.distillation:
            return
        if self.data.pairs != "caption" or self.head.kind != "linear":
            raise InputError("objective.distillation needs data.pairs caption and head.kind linear.")
        if self.init:
            raise InputError(
                "A student's heads lead into its teacher's space. Give init as --image.name or --text.name."
            )
        if self.data.unpaired and not self.learns_unpaired:
            raise InputError("Only objective.distillation can learn from data.unpaired. Set the other terms to 0.")

    @classmethod
    @checks_arguments
    def load(cls, source: str | Path = DEFAULT_PRESET, overrides: Mapping[str, Any] | None = None) -> Self:
        """The settings of a preset or a YAML file, with some of them changed.

        Args:
            source: The name of a preset, or the path of a YAML file.
            overrides: Settings under their dotted keys, or nested by section.

        Raises:
            Error: A key is unknown, a value is out of its range, or two settings contradict each other.

        Example:
            ```python
            config = vtssl.Config.load("adapt", {"data.train": "captions.csv", "train.epochs": 3})
            ```
        """
        if not isinstance(source, str | os.PathLike):
            raise InputError('Config.load takes a preset or a file first, as in Config.load("coco", {"seed": 1}).')
        base, changes = SCHEMA.read(source), SCHEMA.check(overrides or {})
        typed = [*leaves(changes), *(leaves(base) if Path(source).is_file() else ())]
        return SCHEMA.build(SCHEMA.merge(base, changes), typed)

    @property
    def task(self) -> TaskEntry:
        return DISTILLATION if self.objective.distillation and self.data.pairs == "caption" else TASKS[self.data.pairs]

    @property
    def learns_unpaired(self) -> bool:
        """Whether an image and a text in one row of a batch need not belong together."""
        return self.weights.keys() == {"distillation"}

    @property
    def keeps_teachers_images(self) -> bool:
        """Whether its embeddings of images stay exactly its teacher's."""
        return bool(self.teacher) and self.image.name in ("teacher", self.teacher) and self.image.frozen

    @property
    def towers(self) -> dict[str, Image | Text]:
        """The settings of the towers that the run has, under "image" and "text"."""
        return {side: getattr(self, side) for side in self.task.sides}

    @property
    def has_captions(self) -> bool:
        return len(self.towers) == 2

    @property
    def writes_captions(self) -> bool:
        """Whether the run has a caption decoder."""
        return self.has_captions and self.objective.forward > 0

    @property
    def chooses_by_recall(self) -> bool:
        """Otherwise validation goes by the loss. Recall would not notice whether a caption decoder has learned."""
        return self.task.has_retrieval and not self.writes_captions

    @property
    def fits_heads(self) -> bool:
        """Whether head.start fitted applies."""
        return self.head.start == "fitted" and self.head.kind == "linear" and self.task.has_retrieval and not self.init

    @property
    def predictor(self) -> str | None:
        """For a tower that trains alone: the key of its head in `registry.PREDICTORS`."""
        return None if self.task.encodes_signal else "labels" if self.task.labels else self.data.pairs

    @property
    def signal(self) -> str:
        return self.task.signal

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each built-in term that is on."""
        weights = {name: getattr(self.objective, name) for name in TERMS}
        # A frozen image tower can discard nothing.
        if weights["inverse"] is None and self.task.encodes_signal and not self.image.frozen:
            weights["inverse"] = 0.1
        return {name: weight for name, weight in weights.items() if weight}

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return SCHEMA.flatten(self.nested())

    def nested(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "typed"}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes`, which count as the user's."""
        return replace(SCHEMA.instantiate(self.flat() | dict(changes)), typed=self.typed.union(changes))

    def deciding(self) -> dict[str, Any]:
        """The settings that make a run a different run, apart from its length."""
        return {key: value for key, value in self.flat().items() if SCHEMA.rules[key].resume == "fixed"}

    def resolved(self) -> Self:
        """A copy with derived defaults filled in, and with paths that hold from any working directory."""
        values: dict[str, Any] = self.flat() | {"objective.inverse": self.weights.get("inverse", 0.0)}
        values["out"] = str(Path(self.out or f"runs/{self.preset}").expanduser())
        if self.data.train is not None:
            values["data.root"] = None
        if self.teacher and self.image.name == "teacher":
            values["image.name"] = self.teacher
        for key, rule in SCHEMA.rules.items():
            if rule.path == "never" or values[key] is None or "://" in str(values[key]):
                continue
            path = Path(values[key]).expanduser()
            if rule.path == "always" or path.exists():
                values[key] = str(path.resolve())
            if key in _BROUGHT and _brings_weights(values[key]):
                values |= _BROUGHT[key]
        return replace(SCHEMA.instantiate(values), typed=self.typed)

    def for_evaluation(self, overrides: Mapping[str, Any]) -> Self:
        """A run's settings with other data or other evaluation settings. The rest is fixed by its weights."""
        values, changes = self.flat(), SCHEMA.check(overrides)
        for key in changes:
            if SCHEMA.rules[key].evaluation == "fixed":
                raise InputError(f"{key} was fixed when the run was trained; evaluation cannot change it.")
        if changes.keys() & {"data.root", "data.train"}:
            values = {key: value for key, value in values.items() if SCHEMA.rules[key].evaluation != "source"}
        return SCHEMA.instantiate(values | changes).resolved()


def is_run(path: str | Path) -> bool:
    """Whether `path` is a run folder, its model/ alone, or a checkpoint."""
    return any(Path(path, file).is_file() for file in ("run.json", "model.json"))


def is_weights_file(path: str | Path) -> bool:
    """Whether `path` is a file that torch or safetensors wrote."""
    if not (path := Path(path)).is_file() or path.suffix not in (".pt", ".pth", ".ckpt", ".safetensors", ".bin"):
        return False
    with path.open("rb") as file:  # Word vectors end in .bin too, but are no zip archive.
        return path.suffix != ".bin" or file.read(2) == b"PK"


def _brings_weights(name: str) -> bool:
    path = Path(name).expanduser()
    return is_run(path) or path.is_file()


def names_data(key: str) -> bool:
    """Whether a setting matters to a command that only reads data."""
    return key.startswith("data.") and SCHEMA.rules[key].evaluation != "fixed"


def for_probes(key: str) -> bool:
    return names_data(key) or key.startswith("probe.") or key == "device"


def device_of(overrides: Mapping[str, Any]) -> str:
    """The device of an evaluation. The one that a run was trained on says nothing about this machine."""
    return SCHEMA.check(overrides).get("device", "auto")


SCHEMA = Schema(Config)
