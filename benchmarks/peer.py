"""Fine-tunes a published model with open_clip's trainer, at the fastest settings that train all of it."""

import csv
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
from trainers import ALLOCATOR

from vtssl.data.records import Records
from vtssl.runtime.kernels.precision import choose_precision

BATCH = 32

# open_clip's CSV reader takes one caption a row. With a row for each caption, an epoch would pass over the images
# several times, and its few checkpoints would overstate its time to a recall. So each epoch has a column of captions.
_TRAINER = """
import sys, pandas
from open_clip_train import main

def with_the_epochs_captions(state, data, args, train=main.train_one_epoch, **others):
    column = f"epoch_{state.epoch}"
    table = pandas.read_csv(args.train_data, usecols=[column], dtype=str, keep_default_na=False)
    data["train"].dataloader.dataset.captions = table[column]
    train(state, data, args, **others)

main.train_one_epoch = with_the_epochs_captions
sys.exit(main.main(sys.argv[1:]))
"""


def fine_tune(model: str, records: Records, lr: float, epochs: int, out: Path) -> list[tuple[float, Path]]:
    """Each epoch's checkpoint, with the seconds from the command's start until it was written."""
    out.mkdir(parents=True)
    _write_epochs(out / "train.csv", records, epochs)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    precision = {"bf16": "amp_bf16", "fp16": "amp"}.get(choose_precision("auto", torch.device(device)), "fp32")
    # Its default, 10,000 steps, is longer than the whole of a run on a small data set.
    warm_up = math.ceil(0.1 * epochs * (len(records) // BATCH))
    flags = f"--batch-size {BATCH} --lr {lr} --epochs {epochs} --warmup {warm_up} --precision {precision} --siglip"
    flags += f" --device {device} --dataset-type csv --csv-separator , --csv-caption-key epoch_0 --name run"
    flags += f" --opt-kwargs fused=True --workers {0 if device == 'cpu' else 8} --no-persistent-workers"
    flags += " --grad-clip-norm 1 --log-every-n-steps 1"
    command = ["-c", _TRAINER, "--model", model, "--train-data", out / "train.csv", "--logs", out, *flags.split()]
    started = time.time()
    if subprocess.run([sys.executable, *command], env=ALLOCATOR | os.environ, check=False).returncode:
        raise SystemExit(f"open_clip failed with --lr {lr:g}.")
    return sorted((path.stat().st_mtime - started, path) for path in out.glob("run/checkpoints/epoch_*.pt"))


def _write_epochs(path: Path, records: Records, epochs: int) -> None:
    """A row for each image and a column for each epoch. An image's captions take turns, in a shuffled order."""
    generator = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["filepath", *(f"epoch_{epoch}" for epoch in range(epochs))])
        for image, captions, _ in records:
            order = generator.sample(captions, len(captions))
            writer.writerow([image, *(order[epoch % len(order)] for epoch in range(epochs))])
