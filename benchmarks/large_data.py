"""Indexing at scale: ten times COCO's records, and manifests of a million rows. rehearsal.py has COCO's own size.

The captions are made up. Every image is a link to one of a few small files.
"""

import argparse
import json
import multiprocessing
import pickle
import random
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

IMAGES, CAPTIONS_EACH, ROWS, BATCH = 118_000, 5, 1_000_000, 1000
WORDS = ["a", "man", "dog", "sitting", "on", "the", "table", "with", "two", "white", "street", "standing"]


def pairs(images: int) -> Iterator[tuple[int, str]]:
    rng = random.Random(0)
    return ((n // CAPTIONS_EACH, " ".join(rng.choices(WORDS, k=11))) for n in range(images * CAPTIONS_EACH))


def name(image: int) -> str:
    return f"{image:012d}.jpg"


def write_coco(root: Path, images: int) -> None:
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


def index(source: Path, images: Path) -> str:
    started = time.perf_counter()
    records = Splits(Data(train=str(source), images=str(images)), labels=True).train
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
    scale = parser.parse_args().scale
    images, rows, batch = (round(scale * size) for size in (IMAGES, ROWS, BATCH))
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_coco, tenfold := Path(folder, "tenfold"), 10 * images)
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
