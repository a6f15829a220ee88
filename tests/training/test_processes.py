import json
import shutil

import pytest
from launching import PRETRAIN, finish, ranks, run_forked, run_ranks, steps_logged, wait_until
from stepping import EXACT
from support import column, one_tower, settings_file, tiny

import vtssl

pytestmark = pytest.mark.slow

# An odd batch, so that the shares differ; and one unreadable image, which one process alone meets.
TEN_STEPS = EXACT | {"train.steps": 10, "train.batch_size": 15, "augment.min_crop": 0.7, "train.lr": 1e-3}


@pytest.fixture
def alone(own_scenes, tmp_path):
    next((own_scenes / "train2017").iterdir()).write_bytes(b"broken")
    return vtssl.pretrain(tiny(own_scenes, tmp_path / "alone", TEN_STEPS))


@pytest.fixture
def flags(own_scenes, tmp_path):
    return ["--config", settings_file(tiny(own_scenes, tmp_path / "run", TEN_STEPS), tmp_path / "tiny.yaml")]


def assert_same_losses(run, other):
    for name in ("step", "loss", "contrastive", "inverse"):
        assert column(run, name) == pytest.approx(column(other, name), abs=1e-4)


def test_two_processes_with_micro_batches_log_the_losses_of_one(alone, flags, tmp_path):
    outputs = run_ranks(2, PRETRAIN, *flags, "--train.micro_batch_size", 3, "--data.workers", 1)
    assert "on 2 x cpu" in outputs[0]
    assert "Another takes its place" in "".join(outputs)
    assert_same_losses(tmp_path / "run", alone)
    last, expected = (
        json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]) for run in (tmp_path / "run", alone)
    )
    assert last["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)


def test_a_signal_to_one_process_saves_all_and_one_process_resumes(own_scenes, flags, tmp_path, caplog):
    run, longer = tmp_path / "run", TEN_STEPS | {"train.steps": 30, "train.lr": 1e-4}
    with ranks(2, PRETRAIN, *flags, "--train.steps", 30, "--train.lr", 1e-4) as (main, other):
        wait_until(lambda: steps_logged(run) >= 2, main)
        other.terminate()
        finish(other, 130)
        assert f"Stopped and saved at step {steps_logged(run)}." in finish(main, 130)
    vtssl.pretrain(tiny(own_scenes, run, longer))
    assert "The number of processes was 2 and is now 1" in caplog.text
    assert_same_losses(run, vtssl.pretrain(tiny(own_scenes, tmp_path / "unbroken", longer)))


def test_evaluation_shared_among_processes_loses_and_doubles_no_row(own_run, own_scenes):
    for split in ("train2017", "val2017"):
        max((own_scenes / split).iterdir()).unlink()
    expected = vtssl.evaluate(own_run, {"data.root": own_scenes})
    shutil.rmtree(own_run / "eval")
    run_ranks(2, "-m", "vtssl", "evaluate", own_run, "--data.root", own_scenes)
    assert (expected["linear"]["train_images"], expected["retrieval"]["images"]) == (71, 23)
    for name, result in expected.items():
        assert json.loads((own_run / f"eval/{name}.json").read_text()) == pytest.approx(result, abs=1e-3)


@pytest.mark.parametrize("change", ["none", "image", "missing"])
def test_machines_may_differ_in_their_paths_but_not_in_their_data(change, own_scenes, flags, tmp_path):
    first, second, *_ = sorted((shutil.copytree(own_scenes, tmp_path / "disk1") / "train2017").iterdir())[10:]
    (tmp_path / "disk0").symlink_to(own_scenes)
    if change != "none":
        shutil.copy(second, first) if change == "image" else first.unlink()
    script = tmp_path / "own_disk.py"
    root = f"{str(tmp_path / 'disk')!r} + os.environ['RANK']"
    script.write_text(
        "import os, sys\nfrom vtssl.cli import main\n"
        f"sys.exit(main(['pretrain', *sys.argv[1:], '--data.root', {root}]))"
    )
    with ranks(2, script, *flags) as processes:
        outputs = [finish(process, 0 if change == "none" else 2) for process in processes]
    assert ("do not have the same training data" in " ".join(outputs[0].split())) == (change != "none")
    assert steps_logged(tmp_path / "run") == (10 if change == "none" else 0)


def test_processes_that_cannot_meet_are_refused(flags):
    done = run_forked(PRETRAIN, *flags, env={"WORLD_SIZE": "2"})
    assert (done.returncode, "unset WORLD_SIZE" in done.stderr) == (2, True), done.stderr


def test_a_run_with_no_labels_is_evaluated_in_two_processes(scenes, tmp_path):
    run = vtssl.pretrain(one_tower("rotation", scenes / "train2017", tmp_path, {"data.val_share": 0.2}))
    run_ranks(2, "-m", "vtssl", "evaluate", run)
    assert "t-SNE of 14 validation images" in (run / "report.html").read_text()


def test_the_first_fsdp_is_refused(flags):
    done = run_forked(PRETRAIN, *flags, env={"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"})
    assert (done.returncode, "FSDP2 only" in done.stderr) == (2, True), done.stderr
