"""Trains with an augmentation of your own: python examples/own_augmentation.py DATA [SETTINGS]

DATA is anything that --data.train takes. SETTINGS is a preset or a YAML file.
"""

import random
import sys

from torchvision.transforms import v2

import vtssl

auto_contrast = v2.RandomAutocontrast(p=0.5)


def augment(image):
    """Aerial images have no up, so any quarter turn is as good as another."""
    return auto_contrast(image.rotate(random.choice([0, 90, 180, 270]), expand=True))


# vtssl's own crop and flip would follow the transform. These two settings turn them off.
changes = {"data.train": sys.argv[1], "out": "runs/own-augmentation", "augment.min_crop": 1, "augment.flip": False}
config = vtssl.Config.load(sys.argv[2] if sys.argv[2:] else "coco", changes)

run = vtssl.pretrain(config, transform=augment)
print(f"Text-to-image recall at 5: {vtssl.evaluate(run)['retrieval']['text_to_image_r5']:.2f}")
