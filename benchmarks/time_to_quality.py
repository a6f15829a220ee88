"""Seconds from a command's start to a validation mean recall, for open_clip's trainer and for vtssl.

Each side is run alone and writes its curves to a JSON file, and `compare` reads the two. Flags that this script does
not know go to the trainer. Needs the extra `benchmarks`.
"""

import argparse
import csv
import json
import math
import os
import random
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import trainers
from PIL import Image
from transformers import AutoModel, AutoTokenizer

from vtssl.data.records import Records
from vtssl.data.sources.splits import Splits
from vtssl.evaluation.gallery import standard_ranks
from vtssl.settings.sections import Data

TOWERS = trainers.Towers("resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2")
# open_clip would normalise as OpenAI's CLIP does, which is not what this image tower was trained on.
MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD

_VALIDATION = re.compile(r"^Step (\d+) of \d+: .*mean recall (\d\.\d+)")

# open_clip's CSV reader takes one caption a row. With a row for each caption, an epoch would pass over the images
# several times, and its few checkpoints would overstate its time to a recall. So each epoch has a column of captions.
_OPEN_CLIP = """
import sys, open_clip, pandas
from open_clip_train import main

def with_the_epochs_captions(state, data, args, train=main.train_one_epoch, **others):
    column = f"epoch_{state.epoch}"
    table = pandas.read_csv(args.train_data, usecols=[column], dtype=str, keep_default_na=False)
    data["train"].dataloader.dataset.captions = table[column]
    train(state, data, args, **others)

main.train_one_epoch = with_the_epochs_captions
open_clip.add_model_config(sys.argv[1])
sys.exit(main.main(sys.argv[2:]))
"""


class Point(NamedTuple):
    step: int
    seconds: float
    recall: float


class Curve(NamedTuple):
    name: str
    flags: str
    task: dict[str, Any]
    """What must be the same on both sides."""
    points: list[Point]


def write_curves(path: Path, curves: list[Curve]) -> None:
    rows = [curve._asdict() | {"points": [point._asdict() for point in curve.points]} for curve in curves]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows, indent=2) + "\n")


def read_curves(path: Path) -> list[Curve]:
    rows = json.loads(path.read_text()) if path.exists() else []
    return [Curve(**row | {"points": [Point(**point) for point in row["points"]]}) for row in rows]


def task_of(given: argparse.Namespace) -> dict[str, Any]:
    return {"train": str(given.train), "val": str(given.val), "size": given.size, "threads": torch.get_num_threads()}


def download_towers(image: str, text: str) -> None:
    """Otherwise the side that runs first would be timed downloading them."""
    timm.create_model(image, pretrained=True)
    AutoModel.from_pretrained(text)
    AutoTokenizer.from_pretrained(text)


def captioned(records: Records) -> list[tuple[str, list[str]]]:
    rows = (records[row] for row in range(len(records)))
    return [(str(image), list(captions)) for image, captions, _ in rows if captions]


def write_epochs(path: Path, images: list[tuple[str, list[str]]], epochs: int) -> None:
    """A row for each image and a column for each epoch. An image's captions take turns, in a shuffled order."""
    generator = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["filepath", *(f"epoch_{epoch}" for epoch in range(epochs))])
        for image, captions in images:
            order = generator.sample(captions, len(captions))
            writer.writerow([image, *(order[epoch % len(order)] for epoch in range(epochs))])


class Scorer:
    """The standard mean recall of open_clip's checkpoints, with its own preprocessing and vtssl's ranks."""

    def __init__(self, folder: Path, images: list[tuple[str, list[str]]], device: str) -> None:
        import open_clip  # Only this side needs it.

        open_clip.add_model_config(folder / "towers.json")
        model, _, transform = open_clip.create_model_and_transforms("towers", image_mean=MEAN, image_std=STD)
        self.model, self.device = model.to(device).eval(), device
        self.pixels = torch.stack([transform(Image.open(path).convert("RGB")) for path, _ in images])
        ids: dict[str, int] = {}
        self.pairs = torch.tensor(
            [(row, ids.setdefault(text, len(ids))) for row, (_, captions) in enumerate(images) for text in captions]
        )
        self.tokens = open_clip.get_tokenizer("towers")(list(ids))

    @torch.no_grad()
    def __call__(self, weights: dict[str, torch.Tensor]) -> float:
        self.model.load_state_dict(weights)
        images = [self.model.encode_image(part.to(self.device), normalize=True) for part in self.pixels.split(64)]
        texts = [self.model.encode_text(part.to(self.device), normalize=True) for part in self.tokens.split(256)]
        features = torch.cat(images).cpu(), torch.cat(texts).cpu()
        # No score is above a NaN, so a run that diverged would rank every answer first.
        if not all(side.isfinite().all() for side in features):
            return 0.0
        ranks = standard_ranks(*features, self.pairs)
        return sum((found < k).float().mean().item() for found in ranks.values() for k in (1, 5, 10)) / 6


def run_open_clip(given: argparse.Namespace, extra: list[str]) -> None:
    splits = Splits(Data(train=str(given.train), val=str(given.val)))
    train, device = captioned(splits.train), "cuda" if torch.cuda.is_available() else "cpu"
    task = trainers.Task(
        given.out / "train.csv", given.precision, device, given.batch_size, trainers.Towers(*given.towers)
    )
    given.out.mkdir(parents=True)
    write_epochs(task.manifest, train, given.epochs)
    trainers.write_towers(given.out, task.towers, given.size, given.text_length)
    score = Scorer(given.out, captioned(splits.val), device)
    # Its default, 10,000 steps, is longer than the whole of a run on a small data set.
    warm_up = math.ceil(0.05 * given.epochs * (len(train) // task.batch))
    shared = trainers.open_clip_flags(task, best=True) + f" --epochs {given.epochs} --warmup {warm_up}"
    shared += f" --image-mean {' '.join(map(str, MEAN))} --image-std {' '.join(map(str, STD))}"
    shared += " --csv-caption-key epoch_0 --no-persistent-workers"
    curves = read_curves(given.curves)
    for lr in given.lr:
        logs, flags = given.out / f"lr_{lr:g}", [*shared.split(), "--lr", str(lr), *extra]
        command = ["-c", _OPEN_CLIP, given.out / "towers.json", "--train-data", task.manifest, "--logs", logs, *flags]
        started = time.time()
        if subprocess.run([sys.executable, *command], env=trainers.ALLOCATOR | os.environ, check=False).returncode:
            raise SystemExit(f"open_clip failed with --lr {lr:g}.")
        curve = Curve(shlex.join(["open_clip", "--lr", f"{lr:g}", *extra]), shlex.join(flags), task_of(given), [])
        curves.append(curve)
        for path in sorted(logs.glob("run/checkpoints/epoch_*.pt"), key=lambda path: path.stat().st_mtime):
            checkpoint = torch.load(path, map_location="cpu", mmap=True)
            point = Point(checkpoint["global_step"], path.stat().st_mtime - started, score(checkpoint["state_dict"]))
            curve.points.append(point)
            write_curves(given.curves, curves)
        print_curve(curve)


def run_vtssl(given: argparse.Namespace, extra: list[str]) -> None:
    flags = ["--config", "adapt-small", "--image.name", given.towers[0], "--text.name", given.towers[1]]
    flags += ["--image.pooling", "model", "--data.image_size", str(given.size)]
    paths = ["--data.train", given.train, "--data.val", given.val, "--out", given.out]
    command = [sys.executable, "-m", "vtssl", "pretrain", *flags, *paths, *extra]
    curve = Curve(shlex.join(["vtssl", *extra]), shlex.join([*flags, *extra]), task_of(given), [])
    curves = [*read_curves(given.curves), curve]
    started = time.time()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if found := _VALIDATION.match(line):
                curve.points.append(Point(int(found[1]), time.time() - started, float(found[2])))
                write_curves(given.curves, curves)
            print(line, end="", file=sys.stderr, flush=True)
    if process.returncode:
        raise SystemExit(f"vtssl failed with exit status {process.returncode}.")
    if not curve.points:
        raise SystemExit(f"vtssl printed no line that matches {_VALIDATION.pattern}")
    print_curve(curve)


def print_curve(curve: Curve) -> None:
    print(f"\n{curve.name}\n\n| Step | Seconds | Mean recall, % |\n|---|---|---|")
    print("\n".join(f"| {step} | {seconds:.1f} | {100 * recall:.2f} |" for step, seconds, recall in curve.points))
    sys.stdout.flush()


def describe(point: Point) -> str:
    return f"{point.recall:.2%} at {point.seconds:.1f} s (step {point.step})"


def compare(theirs: list[Curve], ours: list[Curve]) -> None:
    for curve in theirs + ours:
        print_curve(curve)
    print()
    for curve in theirs + ours:
        if curve.task != theirs[0].task:
            print(f"Not comparable: {curve.name} ran on {curve.task}, and {theirs[0].name} on {theirs[0].task}.")
    points = [(curve.name, point) for curve in theirs for point in curve.points]
    name, best = max(points, key=lambda named: (round(named[1].recall, 6), -named[1].seconds))
    print(f"open_clip's best is {describe(best)}, by {name}.")
    for curve in ours:
        if reached := next((point for point in curve.points if point.recall >= best.recall), None):
            ratio = best.seconds / reached.seconds
            print(f"{curve.name} first reaches that with {describe(reached)}. open_clip's time over its: {ratio:.2f}.")
        else:
            own = max(curve.points, key=lambda point: point.recall)
            print(f"{curve.name} never reaches that. Its best is {describe(own)}.")
    for curve in theirs + ours:
        print(f"{curve.name} ends with {describe(curve.points[-1])}.")


def main() -> None:
    def absolute(text: str) -> Path:
        # A manifest that is a link names its images from where the link is.
        return Path(text).expanduser().parent.resolve() / Path(text).name

    side = argparse.ArgumentParser(add_help=False)
    side.add_argument("--train", type=absolute, required=True, help="a manifest of image files and their captions")
    side.add_argument("--val", type=absolute, required=True, help="the same, to score on")
    side.add_argument("--size", type=int, required=True, help="of the images, in pixels")
    side.add_argument("--out", type=absolute, required=True, help="a new folder for the trainer's files")
    side.add_argument("--curves", type=absolute, required=True, help="a JSON file, which the curves are added to")
    side.add_argument("--towers", nargs=2, default=TOWERS, metavar=("IMAGE", "TEXT"), help="the same on both sides")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    theirs = commands.add_parser("open_clip", parents=[side], allow_abbrev=False, help="train, then score each epoch")
    theirs.add_argument("--lr", type=float, nargs="+", required=True, help="a run for each, with a clock of its own")
    theirs.add_argument("--epochs", type=int, default=10, help="passes over the images, with one caption of each")
    theirs.add_argument("--batch-size", type=int, default=64)
    theirs.add_argument("--precision", choices=("fp32", "bf16", "fp16"), default="fp32")
    theirs.add_argument("--text-length", type=int, default=32, help="tokens that a caption is cut to")
    commands.add_parser("vtssl", parents=[side], allow_abbrev=False, help="train, and time its validations")
    both = commands.add_parser("compare", help="print the curves, and the times to open_clip's best recall")
    both.add_argument("files", type=Path, nargs=2, metavar="CURVES", help="open_clip's file, then vtssl's")
    given, extra = parser.parse_known_args()
    if given.command == "compare":
        sides = [read_curves(path) for path in parser.parse_args().files]
        for name, path, curves in zip(("open_clip", "vtssl"), given.files, sides, strict=True):
            if not curves or not all(curve.name.startswith(name) for curve in curves):
                parser.error(f"{path} must hold {name}'s curves, and no others")
        compare(*sides)
    elif given.out.exists():
        parser.error(f"{given.out} exists. Name a new folder, so that no earlier run is resumed or scored.")
    else:
        download_towers(*given.towers)
        (run_open_clip if given.command == "open_clip" else run_vtssl)(given, extra)


if __name__ == "__main__":
    main()
