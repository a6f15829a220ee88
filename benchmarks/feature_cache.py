"""Images a second through evaluation's feature extraction, with a tower and a decoder that take no time."""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from measure import alternating, table

from vtssl import Config
from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Record, Records
from vtssl.data.sources.digests import image_digests
from vtssl.evaluation.features import image_features
from vtssl.network.cached import CachedTower
from vtssl.network.model import Model
from vtssl.network.network import Description
from vtssl.network.towers.conv4 import Conv4Tower
from vtssl.network.towers.resize import Resize
from vtssl.runtime.allocator import restart_keeping_freed_memory
from vtssl.runtime.distributed import ALONE
from vtssl.settings.sections import Head

_PIXELS = torch.zeros(3, 8, 8, dtype=torch.uint8)


class NoDecoding(Resize):
    def whole(self, source):
        return _PIXELS


class Instant(Conv4Tower):
    def forward(self, pixels):
        return torch.ones(len(pixels), 2048)


def rate(records: Records, gigabytes: float, batch: int, filled: bool = False) -> float:
    about = {"size": 8, "interpolation": "bilinear", "mean": [0.0], "std": [1.0]}
    tower = Instant(torch.nn.Identity(), about)
    tower.resize = NoDecoding(8, "bilinear")
    model = Model(Description({"image": tower}, Head("identity")))
    config = Config().changed({"data.cache_gigabytes": gigabytes})
    with tempfile.TemporaryDirectory() as folder:
        cached = CachedTower(model, "image", None, Path(folder), config)
        cached.at_once = batch
        for _ in range(1 + filled):
            started = time.perf_counter()
            image_features(model, cached, records, ALONE, 0)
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
        records.digests = image_digests(records)
        runs = {
            "no cache": partial(rate, records, 0, given.batch),
            "filling the cache": partial(rate, records, 5, given.batch),
            "reading it": partial(rate, records, 5, given.batch, filled=True),
        }
        table("Images a second, from files into one matrix", alternating(runs, 3))


if __name__ == "__main__":
    main()
