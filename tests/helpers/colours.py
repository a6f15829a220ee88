"""A task that a tiny SigLIP with random weights can learn: three words name an image's red, green and blue."""

import itertools

import numpy as np
import torch
import transformers
from manifests import as_csv
from PIL import Image
from published import shaken

import vtssl

WORDS = (("dog", "star", "ring", "ball"), ("two", "and", "on", "a"), ("red", "dogs", "beach", "beside"))


def save_siglip(tiny, folder):
    """`tiny` with four blocks a side, and enough patches for a lower resolution."""
    config = transformers.AutoConfig.from_pretrained(tiny)
    config.vision_config.update({"num_hidden_layers": 4, "image_size": 28, "patch_size": 2})
    config.text_config.num_hidden_layers = 4
    torch.manual_seed(0)
    shaken(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 28, "width": 28}).save_pretrained(folder)
    return folder


def patch(path, levels, rng):
    noise = Image.fromarray(rng.integers(24, size=(6, 6, 3), dtype=np.uint8)).resize((28, 28))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((np.asarray(noise) + 72 * np.array(levels)).astype(np.uint8)).save(path)
    return path


def captioned(folder, name, count, shuffled=False):
    rng, kinds = np.random.default_rng(count), itertools.cycle(itertools.product(range(4), repeat=3))
    rows = []
    for number, levels in zip(range(count), kinds, strict=False):
        said = rng.integers(4, size=3) if shuffled else levels
        caption = " ".join(words[level] for words, level in zip(WORDS, said, strict=True))
        rows.append({"image": patch(folder / name / f"{number}.png", levels, rng), "caption": caption})
    return as_csv(folder / f"{name}.csv", rows)


def settings(model, folder, shuffled=False):
    data = {"data.train": captioned(folder, "train", 256, shuffled), "data.val": captioned(folder, "val", 64, shuffled)}
    own = {"init": model, "train.lr": 6e-3, "train.precision": "fp32", "data.workers": 0, "data.group_column": None}
    return data | own


def adapt(settings, out, changes=None):
    return vtssl.Config.load("adapt", settings | {"out": out} | (changes or {}))


def flags(settings):
    words = (word for key, value in settings.items() for word in (f"--{key}", "null" if value is None else value))
    return ["--config", "adapt", *map(str, words)]
