"""Everything from inference down works in a process that never imports torch."""

import pytest
from support import python

pytestmark = pytest.mark.slow

EVERY_MODULE = """
import importlib, pkgutil, sys
for name in ("auditing", "inference", "data", "storage", "settings", "formats"):
    for module in pkgutil.walk_packages(importlib.import_module(f"vtssl.{name}").__path__, f"vtssl.{name}."):
        importlib.import_module(module.name)
print("vtssl.data.sampling.stream" in sys.modules, "torch" in sys.modules)
"""

COMMAND = "import sys; from vtssl.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"

BY_COLOUR = """
import sys
import numpy as np
from PIL import Image, ImageColor
from vtssl.inference.classification import classify_images
from vtssl.inference.embedder import Encoder
from vtssl.inference.gallery import open_gallery
from vtssl.inference.search import search_images

class Colours:
    sides, probe_file = ("image", "text"), None
    index_name = lambda self: "colours"
    logits = lambda self, cosines: 10 * cosines
    project = lambda self, z, side: z / np.linalg.norm(z, axis=1, keepdims=True)

    def encoder(self, side):
        prepare = (lambda image: image.getpixel((0, 0))) if side == "image" else ImageColor.getrgb
        return Encoder(prepare, lambda rows: np.array(rows, np.float32), 2)

gallery = open_gallery([Image.new("RGB", (4, 4), colour) for colour in ("navy", "maroon", "green")])
print(search_images(Colours(), gallery, "red", None, 1)[0].row, "torch" in sys.modules)
print(*(found["label"] for found in classify_images(Colours(), gallery, ["red", "lime", "blue"], "{}")))
"""


def test_no_module_imports_it_even_through_another_library():
    assert python("-c", EVERY_MODULE).stdout == "True False\n"


@pytest.mark.parametrize(
    "words",
    [
        ["check-data", "--data.train", "m.csv"],
        ["pretrain", "--train.epochs", "many"],
        ["search", "run", "--images", "m.csv", "a dog"],
    ],
)
def test_a_mistake_is_reported_before_it_is_imported(words, tmp_path):
    (tmp_path / "m.csv").write_text("left,right\n1,2\n")
    assert python("-c", COMMAND, *words, cwd=tmp_path).stdout == "2 False\n"


def test_any_embedder_searches_and_classifies():
    assert python("-c", BY_COLOUR).stdout == "1 False\nblue red lime\n"
