"""How long a checkpoint of ResNet50 and BERT-base, with AdamW's moments, keeps training waiting."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from measure import alternating, table

from vtssl import Config
from vtssl.network.starting import starting_model
from vtssl.runtime.allocator import restart_keeping_freed_memory
from vtssl.runtime.devices import choose_device
from vtssl.storage.runs import Run
from vtssl.training.checkpointer import Writer
from vtssl.training.checkpoints import begin_checkpoint
from vtssl.training.module import TrainingModule
from vtssl.training.parallel import Parallel
from vtssl.training.progress import Progress
from vtssl.training.step import Step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="coco-paper", help="default: %(default)s, in which all weights train")
    parser.add_argument("--folder", help="on the disk to measure. The default is the temporary folder")
    given = parser.parse_args()
    restart_keeping_freed_memory([])
    config = Config.load(given.config).resolved()
    module = TrainingModule(starting_model(config).to(choose_device("auto", True)), config).prepare()
    step, progress, writer = Step(Parallel(module), config), Progress(), Writer()
    for weight in module.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    step.optimizer.step()
    step.optimizer.zero_grad()

    def save() -> tuple[float, float, float]:
        progress.step, started = progress.step + 1, time.perf_counter()
        writer.submit(begin_checkpoint(Run(Path(folder)), module.model, step.stateful, progress, keep=1))
        copied = last = time.perf_counter()
        # The writing thread may still hold Python's lock, which shows as a gap between this thread's turns.
        blocked, done = 0.0, []
        writer.submit(lambda: done.append(True))
        while not done:
            time.sleep(0.001)
            gap, last = time.perf_counter() - last, time.perf_counter()
            blocked += gap * (gap > 0.01)
        writer.wait()
        return copied - started, copied - started + blocked, last - started

    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        found = zip(*alternating({"save": save}, 5)["save"], strict=True)
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    names = ("the copy in memory", "all the time that training waits", "until it is on the disk")
    table(f"Seconds for {size / 1e9:.2f} GB", dict(zip(names, map(list, found), strict=True)))


if __name__ == "__main__":
    main()
