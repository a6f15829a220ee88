"""What a run will do: its settings and its stages, from layers of settings and plain facts about its data."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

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


class DataFacts(NamedTuple):
    """What a plan needs to know of the training set. A stream tells nothing of its captions and images."""

    examples: int
    unit: str = "images"
    is_stream: bool = False
    mean_captions: int = 1
    most_captions: int = 1
    side: float | None = None
    """The median side of the images, in pixels."""
    patch: int | None = None
    """The side of the image tower's patches, if its image size is free to follow the data."""

    def epoch_size(self, batch_size: int) -> int:
        """A stream's epoch is whole batches."""
        return (self.is_stream and self.examples // batch_size * batch_size) or self.examples


class Stage(NamedTuple):
    """One part of a run. `name` is a key of `registry.STAGES`."""

    name: str
    steps: int
    config: Config


@dataclass(frozen=True)
class Plan:
    config: Config
    layers: Layers
    stages: tuple[Stage, ...]

    @property
    def steps(self) -> int:
        return self.stages[-1].steps

    def stages_from(self, name: str | None) -> tuple[Stage, ...]:
        """The stages that are left for a run whose checkpoint is of the stage `name`."""
        return self.stages[[stage.name for stage in self.stages].index(name) if name else 0 :]


def make_plan(layers: Layers, data: DataFacts, is_new: bool = True, steps: int | None = None) -> Plan:
    """A run that is not new has its data's settings among its preset's, and may have its number of `steps` too."""
    if is_new and layers.config().train.fit_to_data:
        layers = replace(layers, data=_sized(layers.beneath_user(), data, layers.config().train.batch_size))
    config = layers.config().resolved()
    size = data.epoch_size(config.train.batch_size)
    stages = [_fitting(config, size, data)] if config.fits_heads else []
    stages.append(Stage("train", _steps(config, size, data.unit) if steps is None else steps, config))
    return Plan(config, layers, tuple(stages))


def _sized(preset: Layer, data: DataFacts, batch_size: int) -> Layer:
    """The settings that follow from the size of the training set. None depends on the hardware."""
    images = data.epoch_size(batch_size)
    # The batch and the number of steps each grow with the root of the data, and more data needs fewer epochs.
    root = math.sqrt(images / _USUAL_IMAGES)
    batch_size = max(_SMALLEST_BATCH, preset["train.batch_size"] * 2 ** round(math.log2(root)))
    epochs = max(1, round(preset["train.epochs"] / max(1, root)))
    values: Layer = {"train.batch_size": max(2, min(int(batch_size), images // 2)), "train.epochs": epochs}
    values["train.validate_every"] = max(1, epochs // _VALIDATIONS)
    if not data.is_stream:
        values["data.captions_per_image"] = max(1, min(preset["data.captions_per_image"], data.mean_captions))
    if data.side and data.patch:
        # Enlarging an image adds work but no detail, so small images stay about their size, down to half the preset's.
        most = preset["data.image_size"]
        values["data.image_size"] = min(most, data.patch * round(max(data.side, most / 2) / data.patch))
    return values


def _fitting(config: Config, size: int, data: DataFacts) -> Stage:
    """Heads are fitted to whole images and, within reason, to all of their captions."""
    captions = max(min(_MOST_CAPTIONS_TO_FIT, data.most_captions), config.data.captions_per_image)
    own = replace(config, data=replace(config.data, captions_per_image=captions), augment=NO_AUGMENTATION)
    return Stage("fit_heads", math.ceil(min(size, _MOST_IMAGES_TO_FIT) / config.train.batch_size), own)


def _steps(config: Config, size: int, unit: str) -> int:
    train = config.train
    steps = train.steps if train.steps is not None else math.ceil(train.epochs * size / train.batch_size)
    if steps and train.batch_size > size:
        raise InputError(
            f"train.batch_size is {train.batch_size}, but there are {size} training {unit}, and a batch "
            f"holds each once. Set --train.batch_size {size} or less."
        )
    return steps
