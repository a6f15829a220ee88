"""vtssl against open_clip, timm and sentence-transformers, in alternating runs. Needs the extra `benchmarks`."""

import argparse
import csv
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import arithmetic
import inference
import loading
import torch
import trainers
from measure import alternating, in_fresh_process, spread, table
from PIL import Image
from trainers import Task, Timing, Towers

from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data
from vtssl.workflows.prepare import pack_shards

WARM_UP = 2


def rate(timing: Timing, task: Task) -> float:
    return task.batch * (len(timing.ends) - WARM_UP) / (timing.ends[-1] - timing.ends[WARM_UP - 1])


def training(task: Task, captions: list[str], steps: int, rounds: int, product: int) -> None:
    runs = {
        "open_clip, defaults": partial(trainers.open_clip, task, steps, best=False),
        "open_clip, best flags": partial(trainers.open_clip, task, steps, best=True),
        "open_clip, best flags and vtssl's allocator": partial(trainers.open_clip, task, steps, True, allocator=True),
        "vtssl": partial(trainers.vtssl, task, steps),
    }
    needed = in_fresh_process(arithmetic.gigaflop_a_pair, task.towers, captions)

    def best() -> float:
        # With vtssl's allocator, or page faults would be timed too.
        with mock.patch.dict(os.environ, trainers.ALLOCATOR):
            return in_fresh_process(arithmetic.best_gigaflops, task.precision, task.device, product)

    timings = alternating(runs | {"best": best}, rounds)
    most = max(timings.pop("best"))
    rates = {name: [rate(timing, task) for timing in found] for name, found in timings.items()}
    print(f"\nTraining: a pair needs {needed:.1f} GFLOP, and the best product ran at {most:.0f} GFLOP/s.")
    print("| Run | Pairs a second | vtssl's ratio | Peak host memory, GB | Share of that rate |\n|---|---|---|---|---|")
    for name, found in timings.items():
        median, peak = statistics.median(rates[name]), statistics.median(timing.megabytes for timing in found) / 1000
        ratio = statistics.median(rates["vtssl"]) / median
        print(f"| {name} | {spread(rates[name])} | {ratio:.2f} | {peak:.2f} | {median * needed / most:.0%} |")


def frozen(task: Task, images: int, steps: int, rounds: int) -> None:
    whole = 10 * images // task.batch

    def locked(best: bool) -> float:
        """It does the same work in every step, so a few stand for all."""
        timing = trainers.open_clip(task, steps, best, locked=True)
        return timing.ends[-1] + (whole - steps) * task.batch / rate(timing, task)

    runs = {
        "open_clip locked, defaults, extrapolated": partial(locked, best=False),
        "open_clip locked, best flags, extrapolated": partial(locked, best=True),
        "vtssl, frozen": lambda: trainers.vtssl(task, whole, frozen=True).ends[-1],
    }
    table("Seconds for ten epochs with both towers frozen, start-up included", alternating(runs, rounds))


def write_manifest(path: Path, rows: list[tuple[str, str]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("filepath", "title"), *rows])
    return path


def main() -> None:
    parts = ["training", "frozen", "loading", "inference"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="COCO or a part of it; the first 1,000 training images are used")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    full = "fp32" if device == "cpu" else "tf32"  # On a GPU, open_clip's fp32 is always TF32.
    parser.add_argument("--precision", choices=(full, "bf16", "fp16"), default=full)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4 if device == "cpu" else 30, help="timed, after two that are not")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--towers", nargs=2, default=Towers(), metavar=("IMAGE", "TEXT"), help="timm's, and a BERT")
    parser.add_argument("--product", type=int, default=2048, help="the widest matrix in finding the machine's rate")
    given = parser.parse_args()
    train = Splits(Data(root=str(Path(given.root).resolve()))).train
    records = [train[row] for row in range(min(1000, len(train)))]
    rows = [(str(image), caption) for image, captions, _ in records for caption in captions]
    paths, captions = [str(record.image) for record in records], [caption for _, caption in rows]
    hardware = torch.cuda.get_device_name() if device == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, {given.precision}")
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_manifest(Path(folder, "pairs.csv"), rows)
        task = Task(manifest, given.precision, device, given.batch, Towers(*given.towers))
        if "training" in given.only:
            training(task, captions, WARM_UP + given.steps, given.rounds, given.product)
        if "frozen" in given.only:
            frozen(task, len(records), WARM_UP + given.steps, given.rounds)
        if "loading" in given.only:
            large = write_manifest(
                Path(folder, "large.csv"), [row for row in rows if max(Image.open(row[0]).size) >= 500]
            )
            pack_shards(Data(train=str(large), val_share=0), Path(folder, "shards"), 5000, short_side=224)
            runs = {
                "open_clip": partial(loading.open_clip_rate, task, large),
                "vtssl": partial(loading.vtssl_rate, task, large),
                "vtssl, decoding at full size": partial(loading.vtssl_rate, task, large, reduced_decoding=False),
                "vtssl, from shards of --short-side 224": partial(loading.vtssl_rate, task, Path(folder, "shards")),
            }
            table("Images a second from one worker", alternating(runs, given.rounds))
        if "inference" in given.only:
            runs = inference.encoders(task, paths[:160], captions[:1000])
            table("Rows a second in inference", alternating(runs, given.rounds))


if __name__ == "__main__":
    main()
