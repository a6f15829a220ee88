"""Images a second through evaluation's feature extraction, with a tower and a decoder that take no time."""

import argparse
import os
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import torch
from measure import alternating, table

from vtssl.cli.allocator import restart_keeping_freed_memory
from vtssl.data.images.decoding import Resize, StoredImage, held
from vtssl.data.records import Record, Records
from vtssl.distributed import ALONE
from vtssl.features.cached_tower import CachedTower
from vtssl.features.extraction import encode_readable, image_features
from vtssl.model import Model
from vtssl.settings.sections import Head
from vtssl.towers.conv4 import Conv4Tower

_PIXELS = torch.zeros(3, 8, 8, dtype=torch.uint8)


class NoDecoding(Resize):
    def whole(self, source):
        return _PIXELS


class Instant(Conv4Tower):
    def forward(self, pixels):
        return torch.ones(len(pixels), 2048)


def rate(records: Records, gigabytes: float, batch: int, filled: bool = False, from_files: bool = True) -> float:
    about = {"size": 8, "interpolation": "bilinear", "mean": [0.0], "std": [1.0]}
    model = Model({"image": Instant(torch.nn.Identity(), about)}, Head("identity"))
    model.image_tower.resize = NoDecoding(8, "bilinear")
    in_memory = [held(records.image(row)) for row in range(len(records))]
    with tempfile.TemporaryDirectory() as folder:
        cached = CachedTower(model, "image", Path(folder), gigabytes)
        cached.at_once = batch
        for _ in range(1 + filled):
            started = time.perf_counter()
            if from_files:
                image_features(model, cached, records, ALONE, 0)
            else:
                deque(encode_readable(model, in_memory, cached), maxlen=0)
        return len(records) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--bytes", type=int, default=1000, help="of each file, which is read and hashed")
    parser.add_argument("--batch", type=int, default=256, help="256 on an H100, and 32 on a CPU")
    given = parser.parse_args()
    restart_keeping_freed_memory([])
    with tempfile.TemporaryDirectory() as folder:
        for number in range(given.images):
            Path(folder, str(number)).write_bytes(os.urandom(given.bytes))
        records = Records(folder, (Record(StoredImage(str(number), folder), []) for number in range(given.images)))
        for title, from_files in {"whose bytes are in memory": False, "from files into one matrix": True}.items():
            runs = {
                "no cache": partial(rate, records, 0, given.batch, False, from_files),
                "filling the cache": partial(rate, records, 5, given.batch, False, from_files),
                "reading it": partial(rate, records, 5, given.batch, True, from_files),
            }
            table(f"Images a second, {title}", alternating(runs, 3))


if __name__ == "__main__":
    main()
