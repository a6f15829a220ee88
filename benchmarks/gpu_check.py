"""`make gpu-check`: the GPU tests, speed beside open_clip, and what adapt's cache gains. It needs no network."""

import argparse
import csv
import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import trainers
import transformers
from PIL import Image

from vtssl.network.towers.networks import quiet
from vtssl.network.towers.tokenizer import learn_tokenizer
from vtssl.runtime.devices import choose_device
from vtssl.runtime.kernels.precision import choose_precision
from vtssl.threads import cores_per_process

ROOT = Path(__file__).parents[1]
# Together with the start, these stay within fifteen minutes.
TEST_SECONDS, TRAINER_SECONDS, ADAPT_SECONDS = 330, 130, 90
_WORDS = "a an the two man woman dog cat bus train plate table street field on in near with of red white sits stands"


def write_pairs(folder: Path, images: int, rows: int) -> tuple[Path, list[str]]:
    """JPEGs and captions of COCO's usual sizes."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(images):
        blotches = Image.fromarray(rng.integers(256, size=(96, 128, 3), dtype=np.uint8))
        blotches.resize((640, 480), Image.Resampling.BILINEAR).save(folder / f"{number}.jpg", quality=90)
    captions = [" ".join(rng.choice(_WORDS.split(), 8 + rng.geometric(0.3))) for _ in range(max(rows, images))]
    with (folder / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
        pairs = ((folder / f"{row % images}.jpg", caption) for row, caption in enumerate(captions))
        csv.writer(file).writerows([("filepath", "title"), *pairs])
    return folder / "pairs.csv", captions


def write_bert(folder: Path, captions: list[str]) -> Path:
    with quiet():
        transformers.BertModel(transformers.BertConfig()).save_pretrained(folder)
        learn_tokenizer(captions, 1000).save_pretrained(folder)
    return folder


def write_siglip(folder: Path, captions: list[str]) -> Path:
    tokenizer = learn_tokenizer(captions, 1000)
    tokenizer.model_max_length, tokenizer.init_kwargs["model_input_names"] = 64, ["input_ids"]
    with quiet():
        for part in (
            transformers.SiglipModel(transformers.SiglipConfig()),
            transformers.SiglipImageProcessor(),
            tokenizer,
        ):
            part.save_pretrained(folder)
    return folder


def cache_speeds(task: trainers.Task, siglip: str | None, folder: Path, steps: int) -> dict[str, float]:
    """After the first epoch, which fills the cache, and after the batches that the workers had loaded by then."""
    manifest, captions = write_pairs(folder, 4 * task.batch, 20 * task.batch)
    siglip, task = (
        siglip or str(write_siglip(folder / "siglip", captions)),
        task._replace(manifest=manifest, seconds=ADAPT_SECONDS),
    )
    warm_up = 6 + min(32, steps)
    return {
        way: pairs_a_second(
            partial(trainers.adapt, task, siglip=siglip, is_cached=is_cached), task.batch, warm_up, steps
        )
        for way, is_cached in {"with": True, "without": False}.items()
    }


def speed(value: float) -> str:
    return "failed" if math.isnan(value) else f"{value:,.1f}"


def run_tests(simulated: bool, selection: str) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", str(ROOT / "tests/gpu")]
    command += ["-k", selection] + ["-p", "simulated_device"] * simulated
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TEST_SECONDS, cwd=ROOT)
    except subprocess.TimeoutExpired:
        return False, f"not finished after {TEST_SECONDS} seconds"
    if done.returncode:
        print(done.stdout + done.stderr, file=sys.stderr)
    return done.returncode == 0, (done.stdout.strip() or "pytest did not start").splitlines()[-1]


def pairs_a_second(train: Callable[[int], trainers.Timing], batch: int, warm_up: int, steps: int) -> float:
    """NaN if the trainer fails, so that the table is still written."""
    try:
        ends = train(warm_up + steps).ends
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return math.nan
    return batch * steps / (ends[-1] - ends[warm_up - 1])


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, one of {torch.cuda.device_count()}, CUDA {torch.version.cuda}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true", help="on the tests' simulated GPU, to try this script")
    parser.add_argument("--batch", type=int, help="default: 128 on a GPU of 20 GB or more, 32 on a smaller, else 4")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="default: %(default)s")
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="only these, as for pytest's -k")
    parser.add_argument("--towers", nargs=2, metavar=("IMAGE", "TEXT"), help="timm's, and the folder of a BERT")
    parser.add_argument("--siglip", metavar="FOLDER", help="for adapt, in place of a random SigLIP of the base size")
    given, started = parser.parse_args(), time.perf_counter()
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    if given.simulated:
        os.environ["PYTHONPATH"] = str(ROOT / "tests/helpers")
    device = choose_device("cpu" if given.simulated else "auto", training=True)
    is_cuda, precision = device.type == "cuda", "fp32" if device.type == "cpu" else choose_precision("auto", device)
    is_large = is_cuda and torch.cuda.get_device_properties(device).total_memory > 20e9
    # The warm-up outlasts the batches that the workers have loaded ahead.
    batch, warm_up, steps = (
        given.batch or (128 if is_large else 32 if is_cuda else 4),
        *((70, 100) if is_cuda else (2, 3)),
    )
    passed, summary = run_tests(given.simulated, given.tests)
    with tempfile.TemporaryDirectory() as name:
        manifest, captions = write_pairs(Path(name, "pairs"), 4 * batch, batch * (warm_up + steps + 1))
        towers = given.towers or (trainers.Towers().image, str(write_bert(Path(name, "bert"), captions)))
        task = trainers.Task(manifest, precision, device.type, batch, trainers.Towers(*towers))
        task = task._replace(pretrained_image=False, seconds=TRAINER_SECONDS)
        if given.simulated:
            task = task._replace(device="simulated", prelude="import simulated_device")
        theirs = pairs_a_second(lambda count: trainers.open_clip(task, count, best=True), batch, warm_up, steps)
        ours = pairs_a_second(lambda count: trainers.vtssl(task, count), batch, warm_up, steps)
        adapting = cache_speeds(task, given.siglip, Path(name, "adapt"), steps // 2)
    libraries = ("vtssl", "torch", "transformers", "timm", "open_clip_torch")
    names = " and ".join(given.towers or ("ResNet50", "BERT-base"))
    rows = {
        "Device": "simulated, so its speeds mean nothing" if given.simulated else describe(device),
        "Host": f"{torch.cpu.get_capabilities()['cpu_name']}, {cores_per_process()} cores, {platform.system()}",
        "Versions": ", ".join([f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in libraries)]),
        "GPU tests": summary,
        "Sharding, among those tests": f"over {min(2, torch.cuda.device_count())} GPU(s)" if is_cuda else "not run",
        "Training": f"{names}, 224 pixels, batch {batch}, {precision}, {steps} steps after {warm_up}",
        "open_clip with its best flags, pairs a second": speed(theirs),
        "vtssl, pairs a second": speed(ours),
        "vtssl's ratio": "" if math.isnan(ours / theirs) else f"{ours / theirs:.2f}",
        **{f"adapt {way} its cache, images a second": speed(value) for way, value in adapting.items()},
        "Minutes for this check": f"{(time.perf_counter() - started) / 60:.1f}",
    }
    lines = ["| `make gpu-check` | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())]
    given.out.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, f"\nThe table is in {given.out}.", sep="\n")
    return 0 if passed and not math.isnan(ours + theirs + sum(adapting.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
