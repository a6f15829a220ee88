import os
import random
import signal
import sys
import threading
import time

import psutil
import pytest
import safetensors.torch
from crashing import RANDOM, TEN, crash
from launching import PRETRAIN, finish, forked, started, steps_logged, wait_until
from support import assert_same_weights, column, edit_json, full_disk, settings_file, tiny

import vtssl
from vtssl.tasks.augmentation import transform
from vtssl.training.checkpointer import Writer


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    return vtssl.pretrain(tiny(scenes, tmp_path_factory.mktemp("unbroken"), TEN))


@pytest.fixture
def crashed(scenes, tmp_path):
    """Eight steps are logged, and steps 3 and 6 saved."""
    config = tiny(scenes, tmp_path / "run", TEN)
    crash(config, at=8)
    return config


def assert_same_run(run, other):
    assert_same_weights(run, other)
    assert (column(run, "step"), column(run, "loss")) == (column(other, "step"), column(other, "loss"))


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_ends_bit_for_bit_as_the_unbroken_one(scenes, tmp_path):
    kills, rng, run = int(os.environ.get("VTSSL_TEST_KILLS", 3)), random.Random(0), tmp_path / "run"
    config = tiny(scenes, run, RANDOM | {"train.steps": 12 * kills, "train.checkpoint_every": 2})
    command = [PRETRAIN, "--config", settings_file(config, tmp_path / "tiny.yaml")]
    saving, during_a_save = run / "checkpoints/.partial", 0
    for kill in range(kills):
        target = steps_logged(run) + rng.randint(1, 6)
        with forked(*command, "--data.workers", kill % 2) as process:
            wait_until(lambda target=target: steps_logged(run) >= target, process)
            if kill % 2 == 0:
                wait_until(saving.exists, process)
            time.sleep(rng.uniform(0, 0.04 if kill % 2 else 0.004))
            process.kill()
            assert process.wait() == -signal.SIGKILL
        during_a_save += saving.exists()
    print(f"{during_a_save} of {kills} kills came during a write.")
    assert during_a_save
    with forked(*command) as last, forked(*command, "--out", tmp_path / "unbroken") as unbroken:
        finish(last)
        finish(unbroken)
    assert_same_run(run, tmp_path / "unbroken")


def test_resuming_within_an_epoch_decodes_nothing_that_it_skips(crashed, unbroken, monkeypatch):
    decoded, decode = [], transform.decode
    monkeypatch.setattr(transform, "decode", lambda image, _: decoded.append(image.container) or decode(image))
    run = vtssl.pretrain(crashed)
    assert sum(folder.endswith("train2017") for folder in decoded) == (10 - 6) * 16
    assert_same_run(run, unbroken)
    assert saved(run) == ["step-00000009", "step-00000010"]
    assert {path.suffix for path in run.glob("checkpoints/**/*.*")} == {".json", ".safetensors", ".npz"}


def test_fp16_resumes_with_its_loss_scale(scenes, tmp_path):
    half = {"train.precision": "fp16", "train.steps": 12, "train.checkpoint_every": 3, "train.batch_size": 4}
    crash(tiny(scenes, tmp_path / "run", half), at=10)
    runs = [vtssl.pretrain(tiny(scenes, tmp_path / name, half)) for name in ("run", "unbroken")]
    assert set(column(runs[0], "skipped")) == {True, False}
    assert_same_run(*runs)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_to_the_trainer_and_its_workers_saves_at_the_next_step(scenes, tmp_path, number):
    run = tmp_path / "run"
    config = settings_file(tiny(scenes, run, {"train.steps": 10_000, "data.workers": 1}), tmp_path / "tiny.yaml")
    with forked(PRETRAIN, "--config", config) as process:
        wait_until(lambda: steps_logged(run) >= 2, process)
        with pytest.raises(vtssl.Error, match="Another run is training"):
            vtssl.pretrain(vtssl.Config.load(config))
        os.killpg(process.pid, number)
        assert "Traceback" not in finish(process, 130)
    assert saved(run) == [f"step-{steps_logged(run):08d}"]


@pytest.mark.slow
def test_a_trainer_saves_and_stops_when_its_launcher_is_killed(scenes, tmp_path):
    run = tmp_path / "run"
    config = settings_file(tiny(scenes, run, {"train.steps": 10_000}), tmp_path / "tiny.yaml")
    with started(sys.executable, "-m", "accelerate.commands.launch", PRETRAIN, "--config", config) as launcher:
        wait_until(lambda: steps_logged(run) >= 2, launcher)
        launcher.kill()
        finish(launcher, -signal.SIGKILL)  # Waits for the trainer too, which shares its standard output.
    assert saved(run) == [f"step-{steps_logged(run):08d}"]
    assert steps_logged(run) < 500


@pytest.mark.slow
def test_workers_that_outlive_a_killed_run_do_not_hold_its_folder(scenes, tmp_path):
    run = tmp_path / "run"
    config = tiny(scenes, run, {"train.steps": 40, "data.workers": 1})
    with forked(PRETRAIN, "--config", settings_file(config, tmp_path / "tiny.yaml")) as process:
        wait_until(lambda: steps_logged(run) >= 1, process)
        psutil.Process(process.pid).children()[0].suspend()
        process.kill()
        process.wait()
        assert column(vtssl.pretrain(config), "step") == list(range(1, 41))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json", "text/tokenizer.json"])
@pytest.mark.parametrize("harm", ["flip", "delete"])
@pytest.mark.slow
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(crashed, unbroken, tmp_path, caplog, name, harm):
    file = tmp_path / "run/checkpoints/step-00000006" / name
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content) if harm == "flip" else file.unlink()
    assert_same_run(vtssl.pretrain(crashed), unbroken)
    assert "step-00000006 is damaged" in caplog.text


def test_with_every_checkpoint_damaged_nothing_is_started_over(crashed, tmp_path):
    for file in tmp_path.glob("run/checkpoints/*/state.json"):
        file.write_text("")
    with pytest.raises(vtssl.Error, match="Every checkpoint"):
        vtssl.pretrain(crashed)
    assert steps_logged(tmp_path / "run") == 8


def test_a_write_that_fails_leaves_the_last_good_checkpoint(scenes, unbroken, tmp_path):
    config = tiny(scenes, tmp_path, TEN | {"train.keep_checkpoints": 1})
    crash(config, at=4)
    with full_disk(30_000), pytest.raises(vtssl.Error, match="make room"):
        vtssl.pretrain(config)
    assert saved(tmp_path) == ["step-00000003"]
    assert_same_run(vtssl.pretrain(config), unbroken)


def test_training_goes_on_while_a_checkpoint_of_an_earlier_step_is_written(scenes, unbroken, tmp_path, monkeypatch):
    two_steps_later, save_model = threading.Event(), safetensors.torch.save_model

    def slowly(model, file):
        assert "checkpoints" not in file or two_steps_later.wait(60)
        save_model(model, file)

    monkeypatch.setattr(safetensors.torch, "save_model", slowly)
    config = tiny(scenes, tmp_path, TEN)
    crash(config, at=5, callbacks=[lambda row: row["step"] == 5 and two_steps_later.set()])
    assert saved(tmp_path) == ["step-00000003"]
    assert_same_run(vtssl.pretrain(config), unbroken)


def test_nothing_is_written_after_a_write_that_failed():
    writer, written = Writer(), []
    writer.submit(lambda: 1 / 0)
    writer.submit(lambda: written.append("model"))
    with pytest.raises(ZeroDivisionError):
        writer.wait()
    writer.close()
    assert (writer.has_failed, written) == (True, [])


def test_a_finished_run_stays_as_it_is_and_a_greater_length_extends_it(scenes, own_run, command):
    vtssl.linear_eval(own_run)
    again = ["pretrain", "--config", own_run / "config.yaml", "--out", own_run]
    before = column(own_run, "pairs_per_second")
    assert "is finished" in command(*again, "--data.workers", 3).err
    assert "Extending" in command(*again, "--train.steps", 12).err
    assert column(own_run, "pairs_per_second")[:-2] == before
    assert [str(path.relative_to(own_run)) for path in own_run.glob("eval/**/linear.json")] == [
        "eval/step-00000010/linear.json"
    ]


def test_other_settings_or_data_on_a_used_folder_are_refused(own_scenes, tmp_path):
    run = vtssl.pretrain(tiny(own_scenes, tmp_path / "run"))
    with pytest.raises(vtssl.Error, match=r"seed: 0 there, 1 now\s+train.lr: 0.003 there, 0.5 now"):
        vtssl.pretrain(tiny(own_scenes, run, {"seed": 1, "train.lr": 0.5}))
    edit_json(own_scenes / "annotations/captions_train2017.json", lambda c: c["annotations"][0].update(caption="new"))
    with pytest.raises(vtssl.Error, match="texts or labels have changed"):
        vtssl.pretrain(tiny(own_scenes, run))
