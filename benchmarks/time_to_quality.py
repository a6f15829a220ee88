"""Mean recall on a test split against the time that a command took, for `adapt` and for open_clip's trainer.

DATA is a folder with train.jsonl, val.jsonl and test.jsonl, or one in COCO's layout, whose validation images are then
the test. Each command adds its points to OUT/points.jsonl, and `plot` draws them. Flags that this script does not know
go to vtssl. `open_clip` needs the extra `benchmarks`.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import peer
import torch
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from PIL import Image
from transformers import AutoModel, AutoProcessor

import vtssl
from vtssl.data.records import Records
from vtssl.data.sampling.portions import portion
from vtssl.data.sources.splits import Splits
from vtssl.network.cached import CachedTower, frozen_parts
from vtssl.runtime.devices import choose_device
from vtssl.runtime.distributed import ALONE
from vtssl.runtime.kernels.precision import choose_precision
from vtssl.settings.sections import Data
from vtssl.training.recall import Recall

SAMPLE = 64
_TRIAL_IMAGES, _TRIAL_VALIDATION = 320, 150


class Task:
    def __init__(self, given: argparse.Namespace) -> None:
        folder, self.out, self.model = given.data, given.out, given.model
        self.name = folder.name + (f", {given.images:,} images" if given.images else "")
        if (folder / "train.jsonl").exists():
            files = {split: str(folder / f"{split}.jsonl") for split in ("train", "val", "test")}
            splits = Splits(Data(**files))
            self.train, self.val, self.test = splits.train, splits.val, splits.test
        else:
            whole, divided = (Splits(Data(root=str(folder), val_share=share)) for share in (None, 0.1))
            self.train, self.val, self.test = divided.train, divided.val, whole.val
        self.train = portion(self.train, given.images)

    def recall(self, model: str | Path, records: Records, shares_trunks: bool = True) -> float:
        """At the model's own resolution. Models that leave the same blocks frozen share the work of those."""
        loaded, config = vtssl.load(model, device := choose_device("auto")), vtssl.Config.load("adapt")
        cache, precision = self.out / "cache", choose_precision("auto", device)
        parts = {side: CachedTower(loaded, side, None, cache, config, precision) for side in config.towers}
        parts |= frozen_parts(loaded, config, cache, precision) if shares_trunks else {}
        return Recall(loaded, records, parts, ALONE, len(records))().score

    def add(self, trainer: str, seconds: float, **about: Any) -> None:
        point = {"data": self.name, "trainer": trainer, "seconds": round(seconds, 1), **about}
        with (self.out / "points.jsonl").open("a") as file:
            file.write(json.dumps(point) + "\n")
        print(json.dumps(point), flush=True)

    def manifest(self, records: Records, name: str, shuffled: bool = False) -> Path:
        """With the groups that the source has. `shuffled` gives each image the captions of another."""
        rows = list(records)
        others = [rows[row] for row in torch.randperm(len(rows), generator=torch.manual_seed(0))] if shuffled else rows
        lines = (
            json.dumps({"image": str(row.image), "captions": list(other.captions), "group": f"{name} {group}"}) + "\n"
            for row, other, group in zip(rows, others, records.first_in_group(), strict=True)
        )
        (path := self.out / f"{self.name} {name}{' shuffled' * shuffled}.jsonl").write_text("".join(lines))
        return path


def run_pass(task: Task, _given: argparse.Namespace, _extra: list[str]) -> None:
    """The time in which transformers would encode the training set, from a sample of it."""
    device = choose_device("auto")
    model, processor = AutoModel.from_pretrained(task.model).to(device), AutoProcessor.from_pretrained(task.model)
    texts = list(dict.fromkeys(task.train.captions))

    def images(rows: range) -> torch.Tensor:
        opened = [Image.open(str(task.train.image(row))).convert("RGB") for row in rows]
        return model.get_image_features(**processor(images=opened, return_tensors="pt").to(device)).pooler_output

    def captions(rows: range) -> torch.Tensor:
        tokens = processor(
            text=[texts[row] for row in rows], padding="max_length", truncation=True, return_tensors="pt"
        )
        return model.get_text_features(**tokens.to(device)).pooler_output

    seconds = 0.0
    with torch.inference_mode():
        for encode, count in ((images, len(task.train)), (captions, len(texts))):
            encode(range(2))
            rows, started = range(min(SAMPLE, count)), time.perf_counter()
            for start in rows[::32]:
                encode(rows[start : start + 32]).cpu()
            seconds += (time.perf_counter() - started) * count / len(rows)
    task.add("one pass", seconds)


def run_start(task: Task, _given: argparse.Namespace, _extra: list[str]) -> None:
    task.add("the start", 0, recall=task.recall(task.model, task.test))


def run_vtssl(task: Task, given: argparse.Namespace, extra: list[str]) -> None:
    data = ["--data.train", task.manifest(task.train, "train", given.shuffled)]
    data += ["--data.val", task.manifest(task.val, "val", given.shuffled)]
    for minutes in given.minutes:
        for seed in given.seeds:
            limit = f"{minutes:g} minutes" if minutes else "no limit"
            run = task.out / f"{task.name} {limit} seed {seed}{' shuffled' * given.shuffled}"
            if run.exists():
                raise SystemExit(f"{run} exists. Remove it, so that no earlier run is resumed or scored.")
            flags = ["--config", "adapt", "--init", task.model, "--seed", seed, "--out", run]
            flags += ["--train.minutes", minutes] if minutes else []
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "vtssl", "pretrain", *map(str, [*flags, *data, *extra])], check=True)
            seconds, trainer = time.perf_counter() - started, "vtssl" + ", shuffled captions" * given.shuffled
            task.add(trainer, seconds, recall=task.recall(run, task.test), minutes=minutes, seed=seed)


def run_open_clip(task: Task, given: argparse.Namespace, _extra: list[str]) -> None:
    """A short trial of each learning rate on the validation set chooses one. The trials are not timed."""
    model = f"local-dir:{given.same_model if Path(given.same_model).is_dir() else snapshot_download(given.same_model)}"

    def tried(lr: float) -> float:
        ((_, weights),) = peer.fine_tune(model, portion(task.train, _TRIAL_IMAGES), lr, 1, task.out / f"trial {lr:g}")
        return task.recall(weights, portion(task.val, _TRIAL_VALIDATION), shares_trunks=False)

    lr = max(given.lr, key=tried) if len(given.lr) > 1 else given.lr[0]
    for seconds, weights in peer.fine_tune(model, task.train, lr, given.epochs, task.out / f"{task.name} open_clip"):
        task.add("open_clip", seconds, recall=task.recall(weights, task.test, shares_trunks=False), lr=lr)


def plot(out: Path) -> None:
    """A panel for each data set. A part of one is drawn in the panel of the whole."""
    points = [json.loads(line) for line in (out / "points.jsonl").read_text().splitlines()]
    points = [point for point in points if "recall" in point and "shuffled" not in point["trainer"]]
    names = list(dict.fromkeys(point["data"].partition(",")[0] for point in points))
    figure = Figure((2.2 * len(names) + 2.4, 3.3), layout="constrained")
    panels = figure.subplots(1, len(names), squeeze=False, width_ratios=[2] + [1] * (len(names) - 1))[0]
    for name, axes in zip(names, panels, strict=True):
        own = [point for point in points if point["data"].partition(",")[0] == name]
        for trainer, data in dict.fromkeys((point["trainer"], point["data"]) for point in own):
            line = sorted(
                (p["seconds"] / 60, 100 * p["recall"]) for p in own if (p["trainer"], p["data"]) == (trainer, data)
            )
            if trainer == "the start":
                axes.axhline(line[0][1], color="grey", linestyle="--", label=trainer)
            else:
                look = {"color": "C0" if trainer == "vtssl" else "C1", "marker": "o" if data == name else "^"}
                axes.plot(*zip(*line, strict=True), label=trainer + data.removeprefix(name), **look)
        middle = sum(ends := axes.get_ylim()) / 2
        axes.set_ylim(min(ends[0], middle - 3), max(ends[1], middle + 3))
        axes.set(title=name, xlabel="Minutes", xlim=(0, 1.1 * max(point["seconds"] for point in own) / 60 or 1))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Mean recall on the test split, %")
    panels[0].legend(fontsize="small", loc=(0.5, 0.12))
    figure.savefig(out / "time-to-quality.png", dpi=130)
    print(out / "time-to-quality.png")


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).expanduser().absolute()

    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("data", type=absolute, metavar="DATA")
    shared.add_argument("--out", type=absolute, required=True, help="a folder for the runs and the points")
    shared.add_argument("--images", type=int, help="train on only so many")
    shared.add_argument("--model", default=vtssl.Config.load("adapt").init, help="the start, in transformers' form")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("pass", parents=[shared], help="time transformers on the training set")
    commands.add_parser("start", parents=[shared], help="score the start")
    ours = commands.add_parser("vtssl", parents=[shared], allow_abbrev=False, help="a new run for each budget and seed")
    ours.add_argument("--minutes", type=float, nargs="+", default=[None], help="with none, there is no limit")
    ours.add_argument("--seeds", type=int, nargs="+", default=[0])
    ours.add_argument("--shuffled", action="store_true", help="train and validate with the captions of other images")
    theirs = commands.add_parser("open_clip", parents=[shared], help="train, and then score each epoch")
    theirs.add_argument("--lr", type=float, nargs="+", default=[1e-5, 4e-5])
    theirs.add_argument("--epochs", type=int, default=1)
    theirs.add_argument("--same-model", default="timm/ViT-B-16-SigLIP", help="the start, in open_clip's form")
    commands.add_parser("plot").add_argument("--out", type=absolute, required=True)
    given, extra = parser.parse_known_args()
    if given.command == "plot":
        return plot(given.out)
    given.out.mkdir(parents=True, exist_ok=True)
    run = {"pass": run_pass, "start": run_start, "vtssl": run_vtssl, "open_clip": run_open_clip}[given.command]
    return run(Task(given), given, extra)


if __name__ == "__main__":
    main()
