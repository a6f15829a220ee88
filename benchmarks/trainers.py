"""Runs open_clip's trainer and vtssl's as their commands, and times their steps by one clock."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
from measure import megabytes

from vtssl.runtime.allocator import TUNABLES
from vtssl.threads import cores_per_process

ALLOCATOR = {"GLIBC_TUNABLES": TUNABLES}

_OPEN_CLIP = """
import sys, open_clip
from open_clip_train.main import main
open_clip.add_model_config(sys.argv[1])
main(sys.argv[2:])
"""
_VTSSL = """
from vtssl.cli import program
raise SystemExit(program("pretrain"))
"""


class Towers(NamedTuple):
    image: str = "resnet50.a1_in1k"
    """A name that timm knows, or local-dir:FOLDER."""
    text: str = "google-bert/bert-base-uncased"


class Task(NamedTuple):
    manifest: Path
    precision: str
    device: str
    batch: int
    towers: Towers
    pretrained_image: bool = True
    seconds: float = math.inf
    """The most that one trainer may take."""
    prelude: str = ""
    """Python code that runs before the trainer."""


class Timing(NamedTuple):
    ends: list[float]
    """When each step ended, in seconds from the start of the command."""
    megabytes: float


def write_towers(folder: Path, towers: Towers, size: int, text_length: int | None) -> None:
    """Describes the model `towers` to open_clip. With `text_length`, a batch is padded to its longest text only."""
    image, text = towers
    names = {"hf_model_name": text, "hf_tokenizer_name": text}
    length = {"variable_text": True, "context_length": text_length} if text_length else {}
    model = {
        "embed_dim": 512,
        "vision_cfg": {"timm_model_name": image, "timm_pool": "avg", "timm_proj": "linear", "image_size": size},
        "text_cfg": names | {"hf_pooler_type": "mean_pooler", "hf_proj_type": "linear"} | length,
    }
    (folder / "towers.json").write_text(json.dumps(model))


def open_clip_flags(task: Task, best: bool) -> str:
    precision = {"bf16": "amp_bf16", "fp16": "amp"}.get(task.precision, "fp32")
    flags = f"--model towers --batch-size {task.batch} --precision {precision}"
    flags += " --pretrained-image" * task.pretrained_image
    flags += f" --device {task.device} --dataset-type csv --csv-separator , --name run"
    workers = 0 if task.device == "cpu" else min(32, max(1, cores_per_process() - 1))
    return flags + f" --opt-kwargs fused=True --workers {workers}" * best


def open_clip(task: Task, steps: int, best: bool, locked: bool = False, allocator: bool = False) -> Timing:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_towers(folder, task.towers, 224, 32 if best else None)
        flags = open_clip_flags(task, best) + " --log-every-n-steps 1 --save-frequency 0"
        flags += " --lock-image --lock-image-freeze-bn-stats --lock-text --lock-text-freeze-layer-norm" * locked
        command = ["-c", task.prelude + _OPEN_CLIP, name, "--train-data", task.manifest, "--logs", name, *flags.split()]
        env = ALLOCATOR if allocator else {}
        return _watch(command, folder / "run/out.log", lambda log: log.count("Train Epoch"), steps, env, task.seconds)


def vtssl(task: Task, steps: int, frozen: bool = False) -> Timing:
    with tempfile.TemporaryDirectory() as out:
        flags = f"--config coco-paper --train.batch_size {task.batch} --train.precision {task.precision}"
        flags += " --data.val_share 0 --train.epochs 1000"
        flags += " --image.frozen true --text.frozen true --augment.min_crop 1 --augment.flip false" * frozen
        command = ["-c", task.prelude + _VTSSL, "--data.train", task.manifest, "--out", out, *flags.split()]
        command += ["--image.name", task.towers.image, "--text.name", task.towers.text]
        if not task.pretrained_image:
            command += ["--image.pretrained", "false"]
        return _pretrain(command, task, Path(out), steps)


def adapt(task: Task, steps: int, siglip: str, is_cached: bool) -> Timing:
    """Its last stage alone."""
    with tempfile.TemporaryDirectory() as out:
        flags = f"--config adapt --train.batch_size {task.batch} --train.precision {task.precision}"
        flags += " --data.val_share 0 --train.steps 100000" + " --data.cache_gigabytes 0" * (not is_cached)
        command = ["-c", task.prelude + _VTSSL, "--data.train", task.manifest, "--out", out, *flags.split()]
        return _pretrain([*command, "--init", siglip], task, Path(out), steps)


def _pretrain(command: list, task: Task, out: Path, steps: int) -> Timing:
    device = ["--device", task.device] * (task.device in ("cpu", "cuda", "mps"))
    return _watch(command + device, out / "metrics.jsonl", lambda log: log.count("\n"), steps, {}, task.seconds)


def _watch(
    command: list, log: Path, count: Callable[[str], int], steps: int, env: dict[str, str], seconds: float
) -> Timing:
    ends: list[float] = []
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = psutil.Popen(
            [sys.executable, *command], env=os.environ | env, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            while len(ends) < steps:
                if process.poll() is not None:
                    output.seek(0)
                    raise SystemExit(output.read())
                if time.perf_counter() - started > seconds:
                    raise SystemExit(f"Only {len(ends)} of {steps} steps were done after {seconds:.0f} seconds.")
                time.sleep(0.02)
                done = count(log.read_text()) if log.exists() else 0
                # A reading for each, or tiny steps that end between two looks would take no time at all.
                ends += [time.perf_counter() - started for _ in range(len(ends), done)]
            return Timing(ends[:steps], _peak(process))
        finally:
            if process.poll() is None:
                for member in [*process.children(recursive=True), process]:
                    member.kill()
                process.wait()


def _peak(process: psutil.Process) -> float:
    """The trainer's own peak, plus what its workers do not share with it."""
    workers = sum(child.memory_full_info().uss for child in process.children(recursive=True))
    return megabytes("VmHWM", f"/proc/{process.pid}/status") + workers / 1e6
