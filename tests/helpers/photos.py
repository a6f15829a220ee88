"""Generated pictures with enough detail to be known again, and manifests of them."""

import numpy as np
from manifests import as_csv
from PIL import Image

import vtssl

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def photo(number, size=(96, 64)):
    """Its tint is the class that `label` names."""
    rng, tint = np.random.default_rng(number), np.array(COLOURS[label(number)])
    grey = Image.fromarray(rng.integers(256, size=(10, 12), dtype=np.uint8)).resize(size)
    return Image.fromarray(((np.asarray(grey)[..., None] * 2.0 + tint) / 3).astype(np.uint8))


def label(number):
    return list(COLOURS)[number % 3]


def manifest(path, numbers, labels=False):
    """Lists these pictures, and draws those that are not there yet."""
    (path.parent / "photos").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in numbers:
        if not (file := path.parent / f"photos/{number}.png").exists():
            photo(number).save(file)
        row = {"image": f"photos/{number}.png", "caption": f"a {label(number)} picture {number}"}
        rows.append(row | ({"label": label(number)} if labels else {}))
    return as_csv(path, rows)


def adapted(init, out, changes, **own):
    """Trains a few steps from a tiny aligned model or from a run."""
    small = {"train.steps": 3, "train.batch_size": 8, "train.lr": 3e-3, "train.precision": "fp32", "data.workers": 0}
    fixed = {"train.keep": "last", "train.patience": None, "train.fit_to_data": False, "image.patch_dropout": 0.0}
    return vtssl.pretrain(vtssl.Config.load("adapt", small | fixed | {"init": init, "out": out} | changes), **own)
