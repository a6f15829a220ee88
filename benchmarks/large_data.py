"""Indexing at scale: COCO's numbers of records, ten times those, and manifests of a million rows.

The annotations are made up, with COCO's sizes. Every image is a link to one of a few small files.
"""

import argparse
import json
import multiprocessing
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from measure import in_fresh_process, megabytes
from PIL import Image

from vtssl.data.sampling.samplers import IndexSampler
from vtssl.data.sources.splits import Splits
from vtssl.network.towers.resize import Resize
from vtssl.settings.sections import NO_AUGMENTATION, Data
from vtssl.tasks.augmentation.augment import Augmentation
from vtssl.tasks.captions import CaptionCollator
from vtssl.training.loader import Loader

IMAGES, CAPTIONS_EACH, OBJECTS, ROWS, BATCH = 118_000, 5, 860_000, 1_000_000, 1000
WORDS = ["a", "man", "dog", "sitting", "on", "the", "table", "with", "two", "white", "street", "standing"]


def pairs(images: int) -> Iterator[tuple[int, str]]:
    rng = random.Random(0)
    return ((n // CAPTIONS_EACH, " ".join(rng.choices(WORDS, k=11))) for n in range(images * CAPTIONS_EACH))


def name(image: int) -> str:
    return f"{image:012d}.jpg"


def write_coco(root: Path, images: int, objects: int) -> None:
    (root / "annotations").mkdir(parents=True)
    (folder := root / "train2017").mkdir()
    for image in range(images):
        # A file system allows only so many links to a file.
        if original := image % 50_000:
            (folder / name(image)).hardlink_to(folder / name(image - original))
        else:
            Image.new("RGB", (8, 8)).save(folder / name(image))
    listed = [{"id": n, "file_name": name(n), "width": 8, "height": 8, "coco_url": "x" * 60} for n in range(images)]
    captions = [{"id": n, "image_id": image, "caption": text} for n, (image, text) in enumerate(pairs(images))]
    (root / "annotations/captions_train2017.json").write_text(json.dumps({"images": listed, "annotations": captions}))
    outline = [[123.45] * 56]
    found = [{"id": n, "image_id": n % images, "category_id": n % 80, "segmentation": outline} for n in range(objects)]
    categories = [{"id": n, "name": f"class {n}"} for n in range(80)]
    instances = {"images": listed, "annotations": found, "categories": categories}
    (root / "annotations/instances_train2017.json").write_text(json.dumps(instances))


def seconds_to_first_step(root: Path, config: str) -> float:
    """Of the real command, to the end of a step of two pairs."""
    command = [sys.executable, "-m", "vtssl", "pretrain", f"--config={config}", f"--data.root={root}"]
    log, started = root / "run/metrics.jsonl", time.perf_counter()
    with subprocess.Popen([*command, f"--out={root / 'run'}", "--train.batch_size=2"]) as process:
        while not (log.exists() and log.stat().st_size):
            if process.poll() is not None:
                raise SystemExit("Training ended before its first step.")
            time.sleep(0.1)
        process.kill()
    return time.perf_counter() - started


def index(source: Path, images: Path | None = None) -> str:
    started = time.perf_counter()
    records = Splits(Data(train=str(source), images=images and str(images)), labels=True).train
    return f"{time.perf_counter() - started:.0f} s, peak {megabytes('VmHWM'):.0f} MB, {len(records):,} training images"


def no_tokens(texts: list[str]) -> dict[str, torch.Tensor]:
    return dict.fromkeys(("input_ids", "attention_mask"), torch.ones(len(texts), 1, dtype=torch.int64))


def epoch_in_a_worker(root: Path, batch: int) -> str:
    multiprocessing.set_start_method("fork", force=True)  # As in a run; this process inherited "spawn".
    records = Splits(Data(root=str(root), val_share=0)).train
    held = len(pickle.dumps(records)) / len(records.captions)
    sampler = IndexSampler(records, batch, seed=0)
    making = CaptionCollator(Augmentation(NO_AUGMENTATION, Resize(8, "nearest")), no_tokens, seed=0, caches={})
    steps, own = len(records) // batch, []
    for step, _ in enumerate(Loader(sampler, making, range(batch), 0, workers=1).batches(range(steps)), start=1):
        if step in (10, steps // 2, steps - 2):
            own.append(max(child.memory_full_info().uss for child in psutil.Process().children()) / 1e6)
    return (
        f"{held:.0f} bytes a caption; a worker's own MB early, halfway and late: {', '.join(f'{mb:.0f}' for mb in own)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size, down to 0.001")
    parser.add_argument("--config", default="coco-paper", help="for the first step (default: %(default)s)")
    given = parser.parse_args()
    images, objects, rows, batch = (round(given.scale * size) for size in (IMAGES, OBJECTS, ROWS, BATCH))
    with tempfile.TemporaryDirectory() as folder:
        coco, tenfold = Path(folder, "coco"), Path(folder, "tenfold")
        in_fresh_process(write_coco, coco, images, objects)
        print(f"{images:,} images: the first step ends after {seconds_to_first_step(coco, given.config):.0f} s")
        print(f"{images:,} images, with labels:", in_fresh_process(index, coco))
        in_fresh_process(write_coco, tenfold, 10 * images, 0)
        for kind, line in {"csv": "{},{}\n", "jsonl": '{{"image": "{}", "caption": "{}"}}\n'}.items():
            for each in (1, CAPTIONS_EACH):
                with (manifest := Path(folder, f"rows.{kind}")).open("w") as file:
                    file.write("image,caption\n" if kind == "csv" else "")
                    captions = enumerate(pairs(rows // CAPTIONS_EACH))
                    file.writelines(line.format(name(n // each), text) for n, (_, text) in captions)
                print(
                    f"{rows:,} rows of {kind}, {each} an image:",
                    in_fresh_process(index, manifest, tenfold / "train2017"),
                )
        print(f"{10 * images:,} images:", in_fresh_process(epoch_in_a_worker, tenfold, batch))
