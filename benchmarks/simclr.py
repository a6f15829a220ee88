"""vtssl against lightly on CIFAR-10: NT-Xent's value and gradient, and the seconds of an epoch of SimCLR.

Both train the preset's ResNet-18 and head with LARS, from images in memory, with the same augmentation.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from measure import alternating, in_fresh_process, table
from torch.nn import functional as F
from torch.utils.data import DataLoader

import vtssl
from vtssl.data.images.decoding import decode
from vtssl.data.sources.splits import Splits
from vtssl.network.starting import starting_model
from vtssl.objectives import cpc

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Or importing it calls its makers' server.
from lightly.loss import NTXentLoss
from lightly.transforms import SimCLRTransform
from lightly.utils.lars import LARS

WARM_UP = 1


def largest_differences() -> tuple[float, float]:
    torch.manual_seed(0)
    z = torch.randn(2, 512, 128, dtype=torch.float64, requires_grad=True)
    ours, theirs = cpc(*F.normalize(z, dim=2), 0.5, both_views=True), NTXentLoss(0.5)(*z)
    return abs(ours - theirs).item(), torch.autograd.grad(ours - theirs, z)[0].abs().max().item()


class Views(torch.utils.data.Dataset):
    def __init__(self, images: list) -> None:
        self.images, self.transform = images, SimCLRTransform(32, cj_strength=0.5, gaussian_blur=0)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> list[torch.Tensor]:
        return self.transform(self.images[row])


def lightly_step(preset: str, root: str, steps: int, workers: int) -> float:
    config = vtssl.Config.load(preset, {"data.root": root})
    model, device = starting_model(config), "cuda" if torch.cuda.is_available() else "cpu"
    network = torch.nn.Sequential(model.image_tower.backbone, model.head).train()
    network.to(device, memory_format=torch.contiguous_format)
    images = [decode(record.image) for record in Splits(config.data, config.task.needs).train]
    loader = DataLoader(Views(images), config.train.batch_size, shuffle=True, num_workers=workers, drop_last=True)
    loss, optimizer, ends = NTXentLoss(0.5), LARS(network.parameters(), 0.1, 0.9, weight_decay=1e-6), []
    for _, views in zip(range(WARM_UP + steps), loader, strict=False):
        (value := loss(*(network(view.to(device)) for view in views))).backward()
        optimizer.step()
        optimizer.zero_grad()
        value.item()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[WARM_UP - 1]) / (len(ends) - WARM_UP)


def vtssl_step(preset: str, root: str, steps: int, batch: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--config={preset}", f"--data.root={root}", f"--out={out}", "--train.precision=fp32"]
        log = Path(out, "metrics.jsonl")
        with subprocess.Popen([sys.executable, "-m", "vtssl", "pretrain", *flags]) as process:
            while not log.exists() or log.read_text().count("\n") < WARM_UP + steps:
                if process.poll() is not None:
                    raise SystemExit("Training ended early.")
                time.sleep(0.1)
            process.kill()
        rows = map(json.loads, log.read_text().splitlines()[WARM_UP : WARM_UP + steps])
        return sum(batch / row["pairs_per_second"] for row in rows) / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="CIFAR-10's binary files, or a part of them")
    parser.add_argument("--steps", type=int, default=2, help="timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--config", default="cifar10", help="default: %(default)s")
    given = parser.parse_args()
    shared, batch = (given.config, given.root, given.steps), vtssl.Config.load(given.config).train.batch_size
    print("NT-Xent differs by {:.0e}, and its gradient by {:.0e} at most.".format(*largest_differences()))
    runs = {
        "lightly": partial(in_fresh_process, lightly_step, *shared, min(8, os.cpu_count() // 2)),
        "vtssl": partial(vtssl_step, *shared, batch),
    }
    epoch = math.ceil(50_000 / batch)
    seconds = {name: [epoch * step for step in steps] for name, steps in alternating(runs, given.rounds).items()}
    table("Seconds for 50,000 images in fp32, extrapolated", seconds)
