"""The memory of each process in a whole short run on the CPU, sharded and not. The towers start at random."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from measure import in_fresh_process, megabytes
from torch.optim.optimizer import register_optimizer_step_post_hook

import vtssl
from vtssl.data.scenes import draw_scenes
from vtssl.runtime.allocator import restart_keeping_freed_memory
from vtssl.runtime.sharded import own_rows

# ViT-L/16 and BERT-base. Small images and batches leave little but the weights, their gradients and their moments.
LARGE = {"image.name": "vit_large_patch16_224", "text.options": {"num_hidden_layers": 12, "num_attention_heads": 12}}
SHORT = {"data.image_size": 32, "train.batch_size": 8, "train.steps": 3, "train.checkpoint_every": 2, "device": "cpu"}


def train(config: vtssl.Config, count: int, folder: Path, rank: int) -> tuple[float, float]:
    """The megabytes of the tensors that it holds in an update, and its peak beyond that of a tiny run."""
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"LOCAL_WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"}
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=count)
    tiny = {"data.root": config.data.root, "train.sharded": config.train.sharded, "out": folder / "tiny"}
    vtssl.pretrain(vtssl.Config.load("demo", SHORT | tiny))
    before, held = megabytes("VmHWM"), []

    def count_tensors(optimizer: torch.optim.Optimizer, *_: object) -> None:
        tensors = (own for weight, state in optimizer.state.items() for own in (weight, weight.grad, *state.values()))
        held.append(sum(own_rows(own).nbytes for own in tensors) / 1e6)

    register_optimizer_step_post_hook(count_tensors)
    vtssl.pretrain(config.changed({"out": str(folder / "run")}))
    return max(held), megabytes("VmHWM") - before


def launch(config: vtssl.Config, count: int) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as waiting:
        rank = partial(in_fresh_process, train, config.changed({"train.sharded": count > 1}), count, Path(folder))
        return list(waiting.map(rank, range(count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--config", help="a preset or a file, in place of ViT-L/16 and BERT-base")
    given = parser.parse_args()
    restart_keeping_freed_memory([])
    with tempfile.TemporaryDirectory() as folder:
        draw_scenes(Path(folder), train=32, val=8)
        settings = SHORT | {"data.root": folder, "train.precision": given.precision} | ({} if given.config else LARGE)
        config = vtssl.Config.load(given.config or "coco-scratch", settings)
        (whole,), parts = launch(config, 1), launch(config, given.processes)
    print("| Process | Weights, gradients and moments | Peak, with loading and saving |\n|---|---|---|")
    for name, figures in {"alone": whole, **{f"{n} of {len(parts)}": own for n, own in enumerate(parts, 1)}}.items():
        print(f"| {name} | {' | '.join(f'{own:,.0f} MB, {own / whole[0]:.0%}' for own in figures)} |")


if __name__ == "__main__":
    main()
