"""`train.fit_to_data`: the settings that follow from the size of the training set."""

import math
from contextlib import suppress
from statistics import median

from vtssl.data.sampling.samplers import Sampler
from vtssl.data.images.decoding import BadImage, decode
from vtssl.data.records import Records
from vtssl.settings.config import Config
from vtssl.settings.schema import Layer
from vtssl.network.towers.hub import read_config

# The preset's epochs and batch size are those for this many images.
_USUAL_IMAGES = 10_000
_SMALLEST_BATCH = 32
_VALIDATIONS = 10
_SAMPLED = 32


def sized_settings(config: Config, preset: Layer, sampler: Sampler) -> Layer:
    """They replace the preset's, and the user's own come on top. None depends on the hardware."""
    images, records = sampler.epoch_size, sampler.records
    # The batch and the number of steps each grow with the root of the data, and more data needs fewer epochs.
    root = math.sqrt(images / _USUAL_IMAGES)
    batch_size = max(_SMALLEST_BATCH, preset["train.batch_size"] * 2 ** round(math.log2(root)))
    epochs = max(1, round(preset["train.epochs"] / max(1, root)))
    values: Layer = {"train.batch_size": max(2, min(int(batch_size), images // 2)), "train.epochs": epochs}
    values["train.validate_every"] = max(1, epochs // _VALIDATIONS)
    if records:
        usual = math.ceil(records.caption_counts().mean().round(1))
        values["data.captions_per_image"] = max(1, min(preset["data.captions_per_image"], usual))
        if "image" in config.towers and not config.init:
            values["data.image_size"] = _image_size(config, preset["data.image_size"], records)
    return values


def _image_size(config: Config, most: int, records: Records) -> int:
    """Enlarging an image adds work but no detail, so small images stay about their size, down to half of `most`."""
    sides = []
    for row in range(0, len(records), math.ceil(len(records) / _SAMPLED)):
        with suppress(BadImage):
            sides.append(math.sqrt(math.prod(decode(records.image(row)).size)))
    patch = (read_config("image.name", config.image.name, "config.json") or {}).get("patch_size")
    if not sides or not isinstance(patch, int):
        return most
    return min(most, patch * round(max(median(sides), most / 2) / patch))
