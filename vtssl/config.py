"""The settings. Each one's docstring is its `--help` and its row in docs/settings.md."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from vtssl.config_files import DEFAULT_PRESET, Schema
from vtssl.errors import InputError

MIN_TEMPERATURE = 0.01

Format = Literal["csv", "json", "jsonl", "parquet", "flickr", "sidecar", "classes", "images", "shards"]


@dataclass(frozen=True)
class Data:
    """Where the pairs come from"""

    root: str | None = None
    """A data set in its official layout."""
    year: Literal[2014, 2017] | None = None
    """Which COCO to read where data.root holds both; the later one if unset."""
    train: str | None = None
    """Your own manifest, folder or shards, in place of data.root."""
    val: str | None = None
    """The validation set; if unset, the source's own, or else a held-out share of it."""
    val_share: float | None = None
    """The share of images to hold out where there is no validation set. If unset a tenth, and 5,000 at most."""
    images: str | None = None
    """The folder that a manifest's image paths start from; the manifest's own if unset."""
    format: Format | None = None
    """What data.train and data.val are, where their names leave it open."""
    encoding: str = "utf-8"
    """The encoding of manifests and caption files."""
    image_column: str | None = None
    """The column of image paths, where it has no usual name."""
    caption_column: str | None = None
    """The column of captions, where it has no usual name."""
    label_column: str | None = None
    """The column of labels for the probe, where it has no usual name."""
    label_separator: str | None = ",;|"
    """Any of these characters separates the labels in a cell; null keeps a cell whole."""
    samples: int | None = None
    """How many captioned images streamed shards hold. Saves a counting pass where they have no shards.json."""
    pairs: Literal["caption"] = "caption"
    """How a record becomes an input X and its signal S."""
    image_size: int = 224
    """The side, in pixels, of the square that the image tower sees."""
    workers: int | None = None
    """Processes that decode images for each training process; by the number of cores if unset."""
    reduced_decoding: bool = True
    """With augmentation, decode a large JPEG at 1/2, 1/4 or 1/8 size, if its crop keeps enough pixels."""
    cache: str | None = None
    """The folder for the features of frozen and finished towers, which runs may share; cache/ in the run if unset."""
    cache_gigabytes: float = 5.0
    """The most that one tower's cache grows to; 0 turns it off."""
    max_bad_share: float = 0.05
    """Training skips unreadable images, and stops when more than this share of an epoch is unreadable."""


@dataclass(frozen=True)
class Augment:
    """Random changes to training images"""

    min_crop: float = 0.5
    """The smallest share of the area that a crop keeps; 1 keeps the whole image."""
    flip: bool = True
    """Mirror half of the images, except those whose caption says left or right."""
    color_jitter: float = 0.0
    """How far brightness, contrast and saturation vary. Hue stays, since captions name colours."""


@dataclass(frozen=True)
class Image:
    """The image tower F_X"""

    name: str = "resnet50.a1_in1k"
    """A timm name, a timm model on the Hugging Face hub, or a folder that timm saved."""
    pretrained: bool = True
    """Start from the named weights instead of random ones."""
    frozen: bool = False
    """Keep the weights and statistics as they start."""
    frozen_batch_norm: bool = False
    """BatchNorm uses its stored statistics instead of the batch's. Its scale and shift still train."""
    lr_scale: float = 0.1
    """Pretrained weights learn at this multiple of train.lr."""
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of the timm architecture, such as drop_path_rate."""


@dataclass(frozen=True)
class Text:
    """The text tower F_S"""

    name: str = "google-bert/bert-base-uncased"
    """A transformers name or folder; with text.vocabulary_size, also a bare architecture such as bert."""
    pretrained: bool = True
    """Start from the named weights instead of random ones."""
    frozen: bool = False
    """Keep the weights as they start, with dropout off. The map to the image width still trains."""
    lr_scale: float = 0.03
    """Pretrained weights learn at this multiple of train.lr."""
    vocabulary_size: int | None = None
    """Learn a vocabulary of at most this size from the captions, for a tower that is not pretrained."""
    max_length: int = 128
    """Longer texts are cut to this many tokens, or to the model's own limit if that is lower."""
    pooling: Literal["mean", "first"] = "mean"
    """The mean over a text's tokens, or its first token ([CLS])."""
    dropout: float | None = None
    """Replaces every dropout rate of the model."""
    options: dict[str, Any] = field(default_factory=dict)
    """Changes to the transformers configuration, such as num_hidden_layers."""


@dataclass(frozen=True)
class Head:
    """The head G, which both towers share"""

    kind: Literal["identity", "linear"] = "linear"
    """What G is."""
    dim: int = 512
    """The width of G(Z)."""


@dataclass(frozen=True)
class Objective:
    """The terms of the loss"""

    contrastive: float = 1.0
    """The weight of L_CL; 0 turns it off."""
    inverse: float | None = None
    """The weight of L_IP. If unset 0.1, or 0 with a frozen image tower, which can discard nothing."""
    negatives: Literal["one_way", "both_ways"] = "both_ways"
    """Pick S for each X, or also X for each S and average the two."""
    temperature: float = 0.07
    """Divides the scores of L_CL; the starting value if it is learned."""
    learn_temperature: bool = True
    """Train the temperature, which then stays at 0.01 or above."""
    normalize: bool = True
    """Score G(Z) at unit length."""
    inverse_on: Literal["features", "projections"] = "features"
    """Apply L_IP to Z, or to G(Z)."""
    inverse_normalize: bool = True
    """Apply L_IP at unit length, where it lies between 0 and 4 for any tower."""


@dataclass(frozen=True)
class Train:
    """Optimisation"""

    batch_size: int = 128
    """The global batch: the number of pairs that are each other's negatives, on any hardware."""
    micro_batch_size: int | None = None
    """How many pairs pass through a tower at once. Bounds memory and leaves the loss as it is."""
    epochs: int = 10
    """How many times each image is shown."""
    steps: int | None = None
    """The length in steps, which wins over train.epochs; 0 saves the starting weights as a run."""
    lr: float = 1e-3
    """AdamW's peak rate for new weights."""
    warmup: float = 0.05
    """The share of the run in which the rate rises to its peak. A cosine decay follows."""
    weight_decay: float = 0.05
    """AdamW's decay. Norms, biases and the temperature have none."""
    clip_norm: float | None = 5.0
    """Longer gradients are scaled down to this norm."""
    precision: Literal["auto", "fp32", "tf32", "fp16", "bf16"] = "auto"
    """The towers' arithmetic. auto is bf16 where the hardware has it, else fp16 on a GPU, else fp32."""
    compile: bool = False
    """Compile the towers that train, with torch.compile. The first steps then take minutes."""
    checkpoint_activations: bool = False
    """Compute activations again in the backward pass. Saves memory, and BatchNorm still sees the whole batch."""
    checkpoint_every: int = 500
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay."""


@dataclass(frozen=True)
class Probe:
    """Evaluation with labels"""

    penalty: float | None = None
    """The L2 penalty; if unset, the one with the lowest loss on a held-out fifth of the training set."""
    label_share: float = 1.0
    """The share of the training images whose labels the probe and the neighbours may use, such as 0.01."""
    prompt: str = "a photo of a {}"
    """The caption that stands for a class in zero-shot classification, with {} for its name."""


@dataclass(frozen=True)
class Log:
    """Trackers, beside metrics.jsonl"""

    tensorboard: bool = False
    """Write TensorBoard's files to tensorboard/ in the run folder. Needs the extra of that name."""
    wandb: bool = False
    """Send the metrics to Weights & Biases, as its WANDB_* variables say. Needs the extra of that name."""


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
    "augment.color_jitter": (0, 1),
    "image.lr_scale": (0, math.inf),
    "text.lr_scale": (0, math.inf),
    "text.vocabulary_size": (300, math.inf),
    "text.max_length": (3, math.inf),
    "text.dropout": (0, 0.99),
    "head.dim": (1, math.inf),
    "objective.contrastive": (0, math.inf),
    "objective.inverse": (0, math.inf),
    "objective.temperature": (MIN_TEMPERATURE, math.inf),
    "train.batch_size": (2, math.inf),
    "train.micro_batch_size": (1, math.inf),
    "train.epochs": (0, math.inf),
    "train.steps": (0, math.inf),
    "train.lr": (0, math.inf),
    "train.warmup": (0, 1),
    "train.weight_decay": (0, math.inf),
    "train.clip_norm": (1e-6, math.inf),
    "train.checkpoint_every": (1, math.inf),
    "train.keep_checkpoints": (1, math.inf),
    "probe.penalty": (1e-9, math.inf),
    "probe.label_share": (1e-6, 1),
}
_PATHS = ("data.root", "data.train", "data.val", "data.images", "data.cache")
_NAMES_OR_FOLDERS = ("image.name", "text.name")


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
    image: Image = field(default_factory=Image)
    text: Text = field(default_factory=Text)
    head: Head = field(default_factory=Head)
    objective: Objective = field(default_factory=Objective)
    train: Train = field(default_factory=Train)
    probe: Probe = field(default_factory=Probe)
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
        if self.objective.contrastive == 0 and self._inverse_weight() == 0:
            raise InputError("Every term is off. Give objective.contrastive a weight above 0.")
        if self.text.vocabulary_size and self.text.pretrained:
            raise InputError(
                "text.vocabulary_size learns a new vocabulary, which pretrained weights cannot read. "
                "Set it to null, or set text.pretrained to false."
            )

    @classmethod
    def load(cls, source: str | Path = DEFAULT_PRESET, overrides: Mapping[str, Any] | None = None) -> Self:
        """The settings of a preset or a YAML file, changed by `overrides` such as {"train.epochs": 3}."""
        return SCHEMA.build(SCHEMA.merge(SCHEMA.read(source), SCHEMA.check(overrides or {})))

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return SCHEMA.flatten(asdict(self))

    def resolved(self) -> Self:
        """With derived defaults filled in, and paths that hold from any working directory."""
        values: dict[str, Any] = self.flat() | {"objective.inverse": self._inverse_weight()}
        values["out"] = str(Path(self.out or f"runs/{self.preset}").expanduser())
        if self.data.train is not None:
            values["data.root"] = None
        for key in _PATHS + _NAMES_OR_FOLDERS:
            if values[key] is None or "://" in values[key]:
                continue
            path = Path(values[key]).expanduser()
            if key in _PATHS or path.is_dir():
                values[key] = str(path.resolve())
        return SCHEMA.instantiate(values)

    def for_evaluation(self, overrides: Mapping[str, Any]) -> Self:
        """A run's settings with other data or another probe. The rest is fixed by its weights."""
        changes = SCHEMA.check(overrides)
        for key in changes:
            if not open_to_evaluation(key):
                raise InputError(f"{key} was fixed when the run was trained; evaluation cannot change it.")
        base = self
        if changes.keys() & {"data.root", "data.train"}:
            kept = Data(pairs=self.data.pairs, image_size=self.data.image_size, cache=self.data.cache)
            base = replace(self, data=replace(kept, cache_gigabytes=self.data.cache_gigabytes))
        return SCHEMA.instantiate(base.flat() | changes).resolved()

    def _inverse_weight(self) -> float:
        if self.objective.inverse is not None:
            return self.objective.inverse
        return 0.0 if self.image.frozen else 0.1


def names_data(key: str) -> bool:
    return key.startswith("data.") and key not in ("data.image_size", "data.pairs", "data.reduced_decoding")


def open_to_evaluation(key: str) -> bool:
    return names_data(key) or key.startswith("probe.")


SCHEMA = Schema(Config)
