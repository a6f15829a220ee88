"""What a run will do: its settings and its stages, from layers of settings and plain facts about its data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from vtssl.errors import InputError
from vtssl.settings.config import Config
from vtssl.settings.layers import Layers
from vtssl.settings.schema import Layer
from vtssl.settings.sections import NO_AUGMENTATION

# With train.fit_to_data, the preset's epochs and batch size are those for this many images.
_USUAL_IMAGES = 10_000
_SMALLEST_BATCH = 32
_VALIDATIONS = 10
# More would not change the covariances of a few thousand features, and would delay training.
_MOST_IMAGES_TO_FIT, _MOST_CAPTIONS_TO_FIT = 100_000, 8
# With more images than this, the last stage is what gains, so the cheaper ones should not keep it waiting.
_MOST_IMAGES_TO_PREPARE, _EPOCHS_TO_PREPARE = 10_000, 3
# Where a preset has whole towers, these train first, and alone on fewer images. docs/results.md has the evidence.
_FEWEST_FOR_WHOLE_TOWERS = 1000
_LAST_BLOCKS: Layer = {"image.trainable_blocks": 3, "text.trainable_blocks": 4}
_FIXED_IMAGES: Layer = {"augment.min_crop": 1.0, "augment.flip": False}
_TIMES_FOR_A_TEXT, _MOST_TEXTS_AT_ONCE = 2, 16
# Fewer validation images cannot show that trained blocks classify better, so the classifier has more use for them.
_FEWEST_TO_JUDGE_BLOCKS, _FEWEST_OF_A_CLASS = 100, 5


class DataFacts(NamedTuple):
    """What a plan needs to know of the data. A stream tells nothing of its captions and images."""

    examples: int
    unit: str = "images"
    is_stream: bool = False
    mean_captions: int = 1
    most_captions: int = 1
    side: float | None = None
    """The median side of the images, in pixels."""
    patch: int | None = None
    """The side of the image tower's patches, if its image size is free to follow the data."""
    val_examples: int = 0
    is_val_held_out: bool = False
    classes: int = 0
    """Their number, if the images have labels and no captions."""
    has_own_code: bool = False
    """Whether the user's transform or terms take part, which the cheaper stages would pass over."""

    @property
    def can_judge_classes(self) -> bool:
        return self.val_examples >= max(_FEWEST_TO_JUDGE_BLOCKS, _FEWEST_OF_A_CLASS * self.classes)

    def epoch_size(self, batch_size: int) -> int:
        """A stream's epoch is whole batches."""
        return (self.is_stream and self.examples // batch_size * batch_size) or self.examples


class Stage(NamedTuple):
    """One part of a run. `name` is a key of `registry.STAGES`."""

    name: str
    steps: int
    """Of gradient descent if it `trains`, and otherwise the batches that its pass over the data takes."""
    config: Config
    images: int | None = None
    """How many of the training images it uses, if not all."""
    captions: int | None = None
    """The most captions of an image that it uses, if not all."""
    val_images: int | None = None

    @property
    def trains(self) -> bool:
        return self.name == "train"

    @property
    def blocks(self) -> float:
        """How many blocks of the image tower train."""
        image = self.config.image
        return 0 if image.frozen else math.inf if image.trainable_blocks is None else image.trainable_blocks

    def stored(self, run: Config) -> dict[str, Any]:
        usual = run.flat()
        settings = {key: value for key, value in self.config.flat().items() if value != usual[key]}
        parts = {"settings": settings, "images": self.images, "captions": self.captions, "val_images": self.val_images}
        return {"name": self.name, "steps": self.steps} | {key: value for key, value in parts.items() if value}

    @classmethod
    def restored(cls, stored: dict[str, Any], run: Config) -> Self:
        own = {key: value for key, value in stored.items() if key != "settings"}
        return cls(config=run.changed(stored.get("settings", {})), **own)


@dataclass(frozen=True)
class Plan:
    """Steps are counted through all of the stages that train."""

    config: Config
    layers: Layers
    data: DataFacts
    stages: tuple[Stage, ...]

    @property
    def steps(self) -> int:
        return self.steps_before(len(self.stages))

    @property
    def classifies(self) -> bool:
        return any(stage.name == "fit_classifier" for stage in self.stages)

    def steps_before(self, index: int) -> int:
        return sum(stage.steps for stage in self.stages[:index] if stage.trains)

    def drawn_before(self, index: int) -> int:
        """The steps that earlier stages have taken through the same batches as this one."""
        kinds = [(own.images, own.captions, own.config.train.batch_size) for own in self.stages]
        return sum(
            own.steps
            for own, kind in zip(self.stages[:index], kinds, strict=False)
            if own.trains and kind == kinds[index]
        )

    def index_at(self, step: int) -> int:
        """The stage that a checkpoint of this step belongs to."""
        ends = ((index, self.steps_before(index + 1)) for index, stage in enumerate(self.stages) if stage.trains)
        return next((index for index, end in ends if step <= end), len(self.stages) - 1)

    def is_set_by_user(self, *keys: str) -> bool:
        return any(key in self.layers.user for key in keys)

    def with_stages(self, stages: Sequence[Stage]) -> Self:
        return replace(self, stages=tuple(stages))

    def continuing(self, stored: Sequence[dict[str, Any]], has_other_length: bool) -> Self:
        """The stages of a run that has been launched before. Other epochs or steps go to its last stage."""
        plan, train = self.with_stages([Stage.restored(own, self.config) for own in stored]), self.config.train
        if not (has_other_length and self.stages[-1].trains):
            return plan
        if not (last := plan.stages[-1]).trains:
            return plan.with_stages([*plan.stages, self.stages[-1]])
        if train.steps is not None:
            steps = train.steps - plan.steps_before(-1)
        elif last.images:
            steps = math.ceil(train.epochs * last.images / last.config.train.batch_size)
        else:
            steps = self.stages[-1].steps
        return plan.with_stages([*plan.stages[:-1], last._replace(steps=steps)])

    def batch_size_for(self, images: int) -> int:
        """For a stage that uses only so many images."""
        size = self.config.train.batch_size
        if self.layers.set_by().get("train.batch_size") == "data":
            size = min(size, _batch_size(_SMALLEST_BATCH * 2, images))
        return min(size, images)


def make_plan(
    layers: Layers, data: DataFacts, is_new: bool = True, steps: int | None = None, is_plain: bool = False
) -> Plan:
    """A run that is not new has its data's settings among its preset's, and may have its number of `steps` too.

    One that `is_plain` began with a single stage of training, and gets no others.
    """
    if is_new and layers.config().train.fit_to_data:
        sized = _sized(layers.beneath_user(), data, layers.config())
        layers = replace(layers, data=layers.data | sized | _depth(layers, data))
    config = layers.config().resolved()
    size = data.epoch_size(config.train.batch_size)
    stages = (
        [_fitting("fit_student" if config.teacher else "fit_heads", config, size, data)] if config.fits_heads else []
    )
    training = Stage("train", _steps(config, size, data.unit) if steps is None else steps, config)
    is_adapted = config.train.fit_to_data and config.chooses_by_recall
    is_adapted = is_adapted and not (data.is_stream or is_plain or config.teacher)
    is_asked_for = config.train.keep == "last" or {"train.steps", "train.epochs"} & layers.user.keys()
    # Towers that train would leave their classifier behind, if no validation renewed it.
    if is_adapted and data.classes > 1 and (data.val_examples or not (is_asked_for and training.steps)):
        stages.append(_fitting("fit_classifier", _frozen(config), size, data))
        stages += [training] if training.steps and (data.can_judge_classes or is_asked_for) else []
        return Plan(config, layers, data, tuple(stages))
    if is_adapted and _has_cheaper_stages(config, data):
        stages += _cheaper_stages(config, size, data)
    elif is_adapted and (blocks := _blocks_first(layers, config)):
        stages.append(_short(blocks, size))
    return Plan(config, layers, data, (*stages, training))


def _sized(preset: Layer, data: DataFacts, config: Config) -> Layer:
    """The settings that follow from the size of the training set. None depends on the hardware."""
    images = data.epoch_size(config.train.batch_size)
    # More data needs fewer epochs, so that the number of steps grows only with its root.
    epochs = max(1, round(preset["train.epochs"] / max(1, math.sqrt(images / _USUAL_IMAGES))))
    captions = preset["data.captions_per_image"]
    if config.learns_unpaired:  # An epoch counts images, which may carry very many texts.
        turns = _TIMES_FOR_A_TEXT * data.mean_captions
        captions = max(captions, min(_MOST_TEXTS_AT_ONCE, math.ceil(turns / epochs)))
        epochs = max(epochs, math.ceil(turns / captions))
    values: Layer = {"train.batch_size": _batch_size(preset["train.batch_size"], images), "train.epochs": epochs}
    values["train.validate_every"] = max(1, epochs // _VALIDATIONS)
    if not data.is_stream:
        values["data.captions_per_image"] = max(1, min(captions, data.mean_captions))
    if data.side and data.patch:
        # Enlarging an image adds work but no detail, so small images stay about their size, down to half the preset's.
        most = preset["data.image_size"]
        values["data.image_size"] = min(most, data.patch * round(max(data.side, most / 2) / data.patch))
    return values


def _depth(layers: Layers, data: DataFacts) -> Layer:
    """How much of the towers trains, if the preset has them whole."""
    config, preset = layers.config(), layers.beneath_user()
    if not _has_whole_towers(layers):
        return {}
    # New statistics would move the features away from those that the heads were fitted to.
    is_aligned = config.init or (config.fits_heads and config.image.pretrained)
    values: Layer = {"image.frozen_batch_norm": True} if is_aligned else {}
    if data.examples >= _FEWEST_FOR_WHOLE_TOWERS:
        values |= {key: preset[key] for key in ("train.epochs", "train.validate_every")}
        # Someone who limits one tower, perhaps to save memory, does not want all of the other.
        is_limited = any(t.frozen or t.lora_rank or t.trainable_blocks is not None for t in config.towers.values())
        return values | (_LAST_BLOCKS if is_limited else {})
    has_trunk = config.image.pretrained and layers.user.get("image.trainable_blocks", 0) is not None
    return values | _LAST_BLOCKS | (_FIXED_IMAGES if has_trunk else {})


def _has_whole_towers(layers: Layers) -> bool:
    config, preset = layers.config(), layers.beneath_user()
    return config.has_captions and not config.teacher and all(preset[key] is None for key in _LAST_BLOCKS)


def _blocks_first(layers: Layers, config: Config) -> Config | None:
    """The settings of a stage for the last blocks, if whole towers follow and the user has not said what trains."""
    is_pretrained = all(own.pretrained for own in config.towers.values())
    is_free = config.train.steps is None and config.train.epochs and not layers.user.keys() & _LAST_BLOCKS.keys()
    if not (_has_whole_towers(layers) and is_pretrained and is_free):
        return None
    own = _LAST_BLOCKS | {key: value for key, value in _FIXED_IMAGES.items() if key not in layers.user}
    return config.changed(own | {"train.patience": None, "train.compile": False})


def _short(config: Config, size: int) -> Stage:
    """A stage that only prepares for the next."""
    images = _MOST_IMAGES_TO_PREPARE if size > _MOST_IMAGES_TO_PREPARE >= config.train.batch_size else None
    pairs = min(_EPOCHS_TO_PREPARE, config.train.epochs) * (images or size)
    return Stage("train", math.ceil(pairs / config.train.batch_size), config, images)


def _batch_size(usual: int, images: int) -> int:
    """It grows with the root of the data, by powers of two."""
    size = max(_SMALLEST_BATCH, usual * 2 ** round(math.log2(images / _USUAL_IMAGES) / 2))
    return max(2, min(int(size), images // 2))


def _fitting(name: str, config: Config, size: int, data: DataFacts) -> Stage:
    """A fit is to whole images and, within reason, to all of their captions."""
    captions = max(min(_MOST_CAPTIONS_TO_FIT, data.most_captions), config.data.captions_per_image)
    own = replace(config, data=replace(config.data, captions_per_image=captions), augment=NO_AUGMENTATION)
    images = _MOST_IMAGES_TO_FIT if size > _MOST_IMAGES_TO_FIT and not data.is_stream else None
    return Stage(name, math.ceil(min(size, _MOST_IMAGES_TO_FIT) / config.train.batch_size), own, images)


def _frozen(config: Config) -> Config:
    return config.changed({"image.frozen": True, "text.frozen": True})


def _has_cheaper_stages(config: Config, data: DataFacts) -> bool:
    """They are cheap only from the cache, and of use only if validation chooses."""
    image, train = config.image, config.train
    is_cached = config.data.cache_gigabytes and not (config.augment.is_random or train.checkpoint_activations)
    is_chosen = train.keep == "best" and train.steps is None and train.epochs and data.val_examples
    has_blocks = image.trainable_blocks and not image.frozen
    return bool(config.init and is_cached and is_chosen and has_blocks and not data.has_own_code)


def _cheaper_stages(config: Config, size: int, data: DataFacts) -> list[Stage]:
    """The text head in closed form, and then all that follows the towers' last blocks."""
    own: Layer = {"image.trainable_blocks": 0, "image.lora_rank": None, "image.patch_dropout": 0.0, "text.frozen": True}
    heads = config.changed(own | {"train.lr": 2 * config.train.lr, "train.patience": None, "train.compile": False})
    training = _short(heads, size)
    batches = math.ceil((training.images or size) / config.train.batch_size)
    captions = _MOST_CAPTIONS_TO_FIT if data.most_captions > _MOST_CAPTIONS_TO_FIT else None
    return [Stage("fit_text_head", batches, heads, training.images, captions), training]


def _steps(config: Config, size: int, unit: str) -> int:
    train = config.train
    steps = train.steps if train.steps is not None else math.ceil(train.epochs * size / train.batch_size)
    if steps and train.batch_size > size:
        raise InputError(
            f"train.batch_size is {train.batch_size}, but there are {size} training {unit}, and a batch "
            f"holds each once. Set --train.batch_size {size} or less."
        )
    return steps
