"""Seconds that reading a folder and finding its copies takes, the first time and again. One image in 100 has a twin."""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from vtssl.data.sources.splits import Splits
from vtssl.registry import Needs
from vtssl.settings.sections import Data


def draw(photographs: list[Image.Image], folder: Path, number: int) -> None:
    """Four photographs in one of COCO's usual size."""
    image = Image.new("RGB", (640, 480))
    for place, chosen in enumerate(np.random.default_rng(number).integers(len(photographs), size=4)):
        image.paste(photographs[chosen], (place % 2 * 320, place // 2 * 240))
    image.save(folder / f"{number}.jpg", quality=90)
    if number % 100 == 0:
        image.resize((320, 240)).save(folder / f"{number}-half.jpg", quality=70)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder of JPEGs")
    parser.add_argument("images", type=int)
    given = parser.parse_args()
    tiles = [Image.open(file).convert("RGB").resize((320, 240)) for file in sorted(given.photographs.glob("*.jpg"))]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VTSSL_CACHE"] = str(cache := Path(scratch, "cache"))
        (folder := Path(scratch, "images")).mkdir()
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(draw, tiles, folder), range(given.images)))
        del tiles
        time.sleep(3)  # A file that has only just been written is not cached.
        for name in ("first", "again"):
            started = time.perf_counter()
            splits = Splits(Data(train=str(folder)), Needs(images=True))
            twins = sum(len(side) - len(set(side.first_copies())) for side in (splits.train, splits.val))
            print(f"{name}: {time.perf_counter() - started:.1f} s, {twins:,} twins", flush=True)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"cache: {(cache / 'images.sqlite').stat().st_size / 1e6:.0f} MB; peak memory: {peak:.2f} GB")
