"""Each script in benchmarks/ runs at a tiny size, with no network. Its figures mean nothing here."""

import itertools
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from photos import label, manifest, photo
from PIL import Image
from preloaded import LIBRARIES, Preloaded
from sentence_transformers import SentenceTransformer
from support import ROOT, TINY, one_tower, settings_file
from text_models import save_text_model

import vtssl

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

FOLDER = ROOT / "benchmarks"
NOT_SCRIPTS = {"arithmetic", "inference", "loading", "measure", "peer", "trainers"}
# With GLIBC_TUNABLES set, a script does not replace this process with one that has a tuned allocator.
ENV = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "GLIBC_TUNABLES": ""}
SPREAD = r"[\d.]+ \([\d.]+ to [\d.]+\)"


@pytest.fixture(scope="module")
def preloaded():
    server = Preloaded([*LIBRARIES, "open_clip_train.main"], os.environ | ENV | {"OMP_NUM_THREADS": "1"})
    yield server
    server.close()


@pytest.fixture
def run(request, monkeypatch, tmp_path, capsys):
    """Runs the script that the test is named after in this process, and returns what it printed."""
    script = FOLDER / f"{request.function.__name__.removeprefix('test_')}.py"

    def forking(workers, _context):
        # OpenMP's threads do not survive a fork.
        return ProcessPoolExecutor(workers, get_context("fork"), torch.set_num_threads, (1,))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ending:
            assert not ending.code
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(FOLDER)])
    monkeypatch.setattr("measure.ProcessPoolExecutor", forking)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with mock.patch.dict(os.environ, ENV):
        yield run


@pytest.fixture
def forked_commands(preloaded, monkeypatch):
    def popen(command, *rest, new=subprocess.Popen, **options):
        return (preloaded.popen if command[0] == sys.executable else new)(command, *rest, **options)

    monkeypatch.setattr(subprocess, "Popen", popen)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The names of an image tower and a text tower, which timm, open_clip and vtssl can all load."""
    folder, options = tmp_path_factory.mktemp("pair"), TINY["image.options"]
    network = timm.create_model("resnet10t", **options)
    timm.models._hub.save_for_hf(network, str(folder / "image"), model_args=options, safe_serialization=True)
    save_text_model(folder / "text", "bert").float().save_pretrained(folder / "text")
    return f"local-dir:{folder / 'image'}", str(folder / "text")


@pytest.fixture
def config(pair, tmp_path):
    small = {"image.name": pair[0], "text.name": pair[1], "data.image_size": 32, "data.workers": 0}
    small |= {"train.batch_size": 16, "train.precision": "fp32"}
    return settings_file(vtssl.Config.load("coco-paper", small), tmp_path / "tiny.yaml")


def figures(printed):
    """The number of rows that end with a median and its range."""
    return len(re.findall(rf"\| {SPREAD} \|$", printed, re.MULTILINE))


def test_every_script_has_a_test():
    assert {path.stem for path in FOLDER.glob("*.py") if f"test_{path.stem}" not in globals()} == NOT_SCRIPTS


def test_audit(run, aligned, tmp_path):
    assert len(re.findall(r"\d+ s, [\d,]+ MB", run("size", "--pairs", 90))) == 2
    given = [manifest(tmp_path / "m.csv", range(90)), "--model", aligned("clip"), "--seeds", 1]
    assert figures(run("shuffled", *given)) == 4
    assert run("leaving_out", *given).count("the gain without") == 3


def test_check_data(run, forked_commands):
    assert re.fullmatch(r"100 rows: [\d.]+ s\n", run(100, "--split-column"))


def test_checkpoint(run, config):
    assert figures(run("--config", config)) == 3


def test_copies(run, tmp_path):
    for number in range(20):
        photo(number).save(tmp_path / f"{number}.jpg")
    assert re.match(r"first: [\d.]+ s, 1 twins\nagain: [\d.]+ s, 1 twins\ncache: \d+ MB", run(tmp_path, 20))


def test_cpc(run):
    printed = run("--rows", 64, "--timed-rows", 32)
    assert re.fullmatch(r"64 x 512: \d+ MB beyond the inputs\n32 x 512: .* [\d.]+ times\n", printed)


def test_feature_cache(run):
    assert figures(run("--images", 20, "--batch", 8)) == 3


def test_gpu_check(run, forked_commands, pair, deep_siglip, tmp_path):
    models = ["--towers", *pair, "--siglip", deep_siglip]
    printed = run("--simulated", "--tests", "two_devices_do_not_mix", *models, "--batch", 2)
    assert len(re.findall(r"\| adapt with(?:out)? its cache, images a second \| \d", printed)) == 2
    assert "| GPU tests | 1 passed" in printed
    assert re.search(r"\| vtssl's ratio \| \d", printed)
    assert printed.startswith((tmp_path / "gpu-check.md").read_text())


def test_information(run):
    printed = run("--rows", 200, "--dimensions", 1, "--nats", 1)
    assert re.findall(r"\| 1 \| (\w+) \| -?[\d.]+ \|", printed) == ["smile", "infonce"]


def test_large_data(run):
    printed = run("--scale", 0.001)
    assert len(re.findall(r"peak \d+ MB, [1-9][\d,]* training images", printed)) == 4
    assert re.search(r"1,180 images: \d+ bytes a caption; .*: \d+, \d+, \d+\n", printed)


def test_micro_batches(run, scenes, config):
    printed = run(scenes, "--config", config, "--batch", 8, "--micro-batch", 4)
    assert re.fullmatch(r"batch 4: \d+ MB; batch 8: \d+ MB.*\nwithout the pixels: [\d.]+ times\n", printed)


def test_probe(run):
    assert re.fullmatch(r"200 x 8 on .*\npenalty .*, micro ROC-AUC 0\.\d+\n", run("--rows", 200, "--width", 8))


def test_published(run, scenes, aligned, vision_model, pair, tmp_path, monkeypatch):
    # clip_benchmark pins an old torch, so it is not among the tests' dependencies.
    absent = mock.Mock(**{"zeroshot_retrieval.evaluate.return_value": defaultdict(float)})
    monkeypatch.setitem(sys.modules, "clip_benchmark.metrics", absent)
    SentenceTransformer(pair[1], device="cpu").save(str(tmp_path / "sentences"), create_model_card=False)
    vision = map(vision_model, ("dinov2", "resnet", "vit"))
    printed = run(scenes, "--siglip", aligned("siglip"), "--sentences", tmp_path / "sentences", "--vision", *vision)
    differences = [float(found) for found in re.findall(r"the largest difference is (.+)", printed)]
    assert differences == pytest.approx([0] * 7, abs=1e-3)
    assert (printed.count("and clip_benchmark"), "mean_recall: 0." in printed) == (6, True)


def test_search(run, forked_commands, scenes, aligned):
    assert figures(run("command", "--count", 20, "--rounds", 1)) == 3
    assert figures(run("second", "--count", 20, "--rounds", 1)) == 2
    assert "A search of 1,000 images" in run("memory", "--count", 1000)
    printed = run("encoding", "--model", aligned("siglip"), "--images", scenes / "val2017", "--count", 4)
    assert float(re.search(r"differ by at most (.+)\.", printed)[1]) < 1e-3


def test_side_by_side(run, forked_commands, scenes, pair, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "coco")
    for path in sorted((root / "train2017").iterdir())[:20]:  # Loading is timed on large images alone.
        Image.open(path).resize((500, 250)).save(path)
    printed = run(root, "--towers", *pair, "--batch", 2, "--steps", 1, "--rounds", 1, "--product", 16)
    assert len(re.findall(rf"\| {SPREAD} \| [\d.]+ \| [\d.]+ \| \d+% \|", printed)) == 4
    assert figures(printed) == 3 + 4 + 4


def test_simclr(run, forked_commands, tmp_path):
    rows = np.random.default_rng(0).integers(256, size=(2, 24, 3073), dtype=np.uint8)
    rows[..., 0] %= 2
    (root := tmp_path / "cifar").mkdir()
    rows[0].tofile(root / "data_batch_1.bin")
    rows[1].tofile(root / "test_batch.bin")
    (root / "batches.meta.txt").write_text("airplane\nautomobile\n")
    small = {"image.options": {"channels": [8, 8, 8, 8]}, "train.batch_size": 4, "data.workers": 0}
    config = settings_file(vtssl.Config.load("cifar10", small), tmp_path / "tiny.yaml")
    printed = run(root, "--config", config, "--steps", 1, "--rounds", 1)
    assert float(re.match(r"NT-Xent differs by (\S+),", printed)[1]) < 1e-9
    assert figures(printed) == 2


def test_supervised(run, tmp_path):
    for number in range(48):
        (folder := tmp_path / ("train" if number < 40 else "val") / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        photo(number).save(folder / f"{number}.jpg")
    untrained = {"data.val": tmp_path / "val", "train.steps": 0}
    like = vtssl.pretrain(one_tower("rotation", tmp_path / "train", tmp_path / "run", untrained))
    assert re.fullmatch(rf"val: accuracy {SPREAD}\n", run(like, "--labels", 16, "--draws", 1, "--steps", 1))


def test_text_towers(run, scenes, corpus, config, tmp_path):
    small = settings_file(one_tower("mlm", None, "unused"), tmp_path / "small.yaml")
    sizes = ["--epochs", 1, "--rates", 1, "--seeds", 1]
    assert figures(run(scenes, corpus, tmp_path / "out", "--config", config, "--small", small, *sizes)) == 4


def splits_of(folder, counts=(48, 12, 12)):
    """The three manifests of a data set with captions and labels."""
    (folder / "images").mkdir(parents=True)
    numbers = iter(range(sum(counts)))
    for split, count in zip(("train", "val", "test"), counts, strict=True):
        rows = []
        for number in itertools.islice(numbers, count):
            photo(number).save(folder / f"images/{number}.png")
            rows.append({"image": f"images/{number}.png", "caption": f"a picture {number}", "label": label(number)})
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def test_time_to_quality(run, forked_commands, aligned, tmp_path):
    shared = [splits_of(tmp_path / "photos"), "--out", "out", "--model", aligned("siglip")]
    run("pass", *shared)
    run("start", *shared)
    run("vtssl", *shared, "--minutes", 9, "--train.steps", 2, "--train.precision", "fp32")
    run("open_clip", *shared, "--images", 40, "--lr", 1e-3, "--same-model", aligned("open_clip_siglip"))
    points = [json.loads(line) for line in (tmp_path / "out/points.jsonl").read_text().splitlines()]
    assert [point["trainer"] for point in points] == ["one pass", "the start", "vtssl", "open_clip"]
    assert all(0 < point["recall"] <= 1 for point in points[1:])
    assert Image.open(run("plot", "--out", "out").strip()).width > 500


def test_serving(run, aligned, tmp_path):
    model = aligned("siglip")
    printed = run(splits_of(tmp_path / "photos") / "test.jsonl", model, "--peer", model, "--rounds", 1)
    assert re.search(rf"\| {model.name} \| [\d.]+ \| \d+ \| [\d.]+ \| [\d.]+ \|", printed)


def test_dimensions(run, own_run):
    assert len(re.findall(r"\| [\d.]+ \| [\d.]+ \| $", run(own_run, "--sizes", 2, 4, "--steps", 2), re.M)) == 1 + 7


def test_few_shots(run, aligned, tmp_path):
    printed = run(splits_of(tmp_path / "photos"), "--model", aligned("siglip"), "--shots", 6, "--seeds", 1)
    assert re.search(rf"balanced accuracy of adapt \| {SPREAD}", printed)
    assert re.search(rf"others rejected \| {SPREAD}", printed)


def test_data_size(run, pair, tmp_path):
    given = ["--sizes", 48, "--choices", "heads", "default", "--image", pair[0], "--text", pair[1]]
    assert re.search(r"\| 48( \| [\d.]+ ± [\d.]+, [\d.]+){2} \|", run(splits_of(tmp_path / "photos"), *given))


def test_rehearsal(run):
    rows = re.findall(r"\| `(.*)` \| \d+ s, [\d.]+ GB \|", run("--scales", 0.009))
    assert [row.split()[1] for row in rows] == [
        "data_prep/coco.py",
        "launch",
        "launch",
        "scripts/linear_eval.py",
        "evaluate",
    ]


def test_sharded_memory(run, config):
    shares = re.findall(r"\| (?:alone|\d of 2) \| [\d,]+ MB, (\d+)%", run("--processes", 2, "--config", config))
    assert list(map(int, shares)) == pytest.approx([100, 50, 50], abs=10)
