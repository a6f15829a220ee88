"""Whole runs under train.sharded. test_step.py has its gradients."""

import os
import random
import signal
import time

import colours
import pytest
import torch
from crashing import RANDOM
from launching import PRETRAIN, finish, ranks, run_ranks, steps_logged, wait_until
from own_terms import own_terms
from safetensors.torch import load_file
from sharding import STEADY, check_sharded_run
from support import ROOT, assert_same_weights, column, metrics, settings_file, tiny, weights

import vtssl
from vtssl.storage.runs import Run

pytestmark = pytest.mark.slow


def command(config, folder, *flags):
    return [PRETRAIN, "--config", settings_file(config, folder / "settings.yaml"), *flags]


def assert_same_course(run, other, tolerance=1e-4):
    found, expected = (
        [{key: value for key, value in row.items() if "second" not in key} for row in metrics(own)]
        for own in (run, other)
    )
    assert found == [pytest.approx(row, abs=tolerance, rel=tolerance) for row in expected]


@pytest.fixture(scope="module")
def alone(scenes, tmp_path_factory):
    return vtssl.pretrain(tiny(scenes, tmp_path_factory.mktemp("alone"), STEADY))


def test_it_trains_validates_and_keeps_what_one_process_does(alone, scenes, tmp_path):
    run = tmp_path / "run"
    run_ranks(3, *command(tiny(scenes, run, STEADY), tmp_path, "--train.sharded", "--train.micro_batch_size", 2))
    assert_same_course(run, alone)
    assert Run(run).read_kept() == pytest.approx(Run(alone).read_kept(), abs=1e-4)
    for part in ("", "untrained"):
        torch.testing.assert_close(weights(run / part), weights(alone / part), rtol=0, atol=1e-5)
    last = "checkpoints/step-00000010"
    torch.testing.assert_close(*(vtssl.load(own / last).state_dict() for own in (run, alone)), rtol=0, atol=1e-5)

    parts = [load_file(file) for file in sorted((run / last / "optimizer").iterdir())]
    moments = load_file(alone / last / "optimizer.safetensors")
    shares = [
        sum(own.numel() for own in part.values()) / sum(own.numel() for own in moments.values()) for part in parts
    ]
    assert shares == pytest.approx([1 / 3] * 3, abs=0.08)
    assert {path.suffix for path in run.glob("checkpoints/**/*.*")} == {".json", ".safetensors", ".npz"}


def test_a_group_of_one_is_sharded_too(scenes, tmp_path):
    check_sharded_run(1, scenes, tmp_path)


STOPPING = """
import sys, vtssl
from own_terms import own_terms

def stop(row):
    if row["step"] == int(sys.argv[2]):
        sys.exit(7)

vtssl.pretrain(vtssl.Config.load(sys.argv[1]), terms=own_terms(), callbacks=[stop])
"""


def test_a_run_with_own_terms_resumes_with_any_number_of_processes_sharded_or_not(scenes, tmp_path):
    settings, run = STEADY | {"train.optimizer": "adamw", "train.lr": 1e-3, "train.steps": 12}, tmp_path / "run"
    (script := tmp_path / "stopping.py").write_text(STOPPING)
    helpers = {"PYTHONPATH": str(ROOT / "tests/helpers")}
    for count, is_sharded, step in ((1, False, 2), (2, True, 6), (3, True, 9)):
        file = settings_file(tiny(scenes, run, settings | {"train.sharded": is_sharded}), tmp_path / "settings.yaml")
        with ranks(count, script, file, step, env=helpers) as (main, *others):
            finish(main, 7)
            for other in others:
                finish(other, 1)
        assert (run / f"checkpoints/step-{step:08d}/optimizer").is_dir() == is_sharded
    for out in (run, tmp_path / "unbroken"):
        vtssl.pretrain(tiny(scenes, out, settings), terms=own_terms())
    assert_same_course(run, tmp_path / "unbroken", 1e-3)


def test_kills_at_random_moments_resume_to_the_same_weights(scenes, tmp_path):
    kills, rng, run = int(os.environ.get("VTSSL_TEST_KILLS", 3)), random.Random(0), tmp_path / "run"
    settings = RANDOM | {"train.steps": 8 * kills, "train.checkpoint_every": 2, "train.keep": "best"}
    training = command(tiny(scenes, run, settings | {"train.sharded": True}), tmp_path)
    saving, during_a_save = run / "checkpoints/.partial", 0
    for kill in range(kills):
        target = steps_logged(run) + rng.randint(1, 5)
        with ranks(2, *training) as processes:
            wait_until(lambda target=target: steps_logged(run) >= target, processes[0])
            if kill % 2 == 0:
                wait_until(saving.exists, processes[0])
            time.sleep(rng.uniform(0, 0.2 if kill % 2 else 0.02))
            rng.shuffle(processes)
            during_a_save += saving.exists()
            processes[0].kill()
            assert processes[0].wait() == -signal.SIGKILL
            assert "Another process of this run has ended" in " ".join(finish(processes[1], 1).split())
    print(f"{during_a_save} of {kills} kills came during a write.")
    assert during_a_save
    run_ranks(2, *training)
    run_ranks(2, *training, "--out", unbroken := tmp_path / "unbroken")
    assert_same_weights(run, unbroken)
    assert_same_course(run, unbroken, 0)
    last = f"checkpoints/step-{8 * kills:08d}"
    torch.testing.assert_close(*(vtssl.load(own / last).state_dict() for own in (run, unbroken)), rtol=0, atol=0)


@pytest.mark.parametrize("changes", [{}, {"image.lora_rank": 2, "text.lora_rank": 2}], ids=["blocks", "lora"])
def test_the_stages_of_adapt_with_their_caches_and_a_longer_run(changes, deep_siglip, tmp_path):
    settings = colours.settings(deep_siglip, tmp_path) | changes | {"train.patience": None}
    runs = tmp_path / "run", tmp_path / "alone"
    for epochs in (2, 3):
        own = settings | {"train.epochs": epochs}
        run_ranks(2, PRETRAIN, *colours.flags(own), "--out", runs[0], "--train.sharded")
        vtssl.pretrain(colours.adapt(own, runs[1]))
    assert [stage["name"] for stage in Run(runs[0]).read_launch().stages] == ["fit_text_head", "train", "train"]
    assert column(runs[0], "loss") == pytest.approx(column(runs[1], "loss"), abs=2e-3)
    assert weights(runs[0]).keys() == weights(runs[1]).keys()
    last = f"checkpoints/step-{steps_logged(runs[0]):08d}"
    for part in ("", last):
        found, expected = (vtssl.load(run / part).encode_texts(["red", "a blue one"]) for run in runs)
        torch.testing.assert_close(found, expected, rtol=0, atol=5e-3)


def test_a_process_with_nothing_to_validate_keeps_pace_and_fp16_finds_one_scale(own_scenes, tmp_path):
    for image in sorted((own_scenes / "val2017").iterdir())[:8]:  # The whole share of the first process.
        image.write_bytes(image.read_bytes()[:60])
    settings = {"train.precision": "fp16", "train.steps": 12, "train.batch_size": 6, "train.sharded": True}
    run_ranks(3, *command(tiny(own_scenes, run := tmp_path / "run", settings), tmp_path))
    assert set(column(run, "skipped")) == {True, False}
    assert metrics(run)[-1]["val_mean_recall"] > 0
